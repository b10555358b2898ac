"""Files, downloads, the Hugging Face Hub and tables."""
