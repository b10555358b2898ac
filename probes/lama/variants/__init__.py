"""LAMA with other prompts or facts: without guessable facts, negated, misprimed, or without the subject."""
