"""The fine-tuning tasks: their data, labels and metrics."""
