"""Weighted masking and probes in transformers' Trainer and in other training loops."""
