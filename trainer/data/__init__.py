"""The data of a run: its corpus, parallel texts and tasks, and how they become training steps."""
