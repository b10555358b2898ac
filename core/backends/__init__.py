"""Forward-pass backends: the optimized ones, and the model's unmodified forward pass as their reference."""
