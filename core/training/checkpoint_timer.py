"""Decides when to save a checkpoint if no interval in steps is set."""

import time

MIN_INTERVAL_SECONDS = 60
MAX_INTERVAL_SECONDS = 600
SAVE_TIME_FRACTION = 0.02


class CheckpointTimer:
    """Spaces checkpoints so that saving takes `SAVE_TIME_FRACTION` of the time, within fixed bounds."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._save_seconds = 0.0

    def restart(self, save_seconds: float = 0.0) -> None:
        """Start the next interval, after a save that took `save_seconds`."""
        self._start_time = time.perf_counter()
        self._save_seconds = save_seconds

    def is_expired(self) -> bool:
        interval = max(self._save_seconds / SAVE_TIME_FRACTION, MIN_INTERVAL_SECONDS)
        return time.perf_counter() - self._start_time > min(interval, MAX_INTERVAL_SECONDS)
