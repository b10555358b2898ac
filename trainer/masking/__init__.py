"""Selects the tokens, words, phrases or spans to predict, and masks them."""
