"""Token sequences, and how they are sampled and batched."""
