"""The formats in which a model performs a task: with a head, as text-to-text, or zero-shot."""
