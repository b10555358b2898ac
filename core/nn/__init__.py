"""Transformer layers on packed sequences, for inference and training."""
