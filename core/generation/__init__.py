"""Greedy generation. `Generator` is the entry point for a local model."""
