"""Model compression: structured pruning and low-rank embeddings."""
