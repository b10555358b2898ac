"""The training loop that pretraining and fine-tuning share, with its checkpoints and its log."""
