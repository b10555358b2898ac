"""Prompts and words as token ids."""
