"""Defers SIGINT, SIGTERM and SIGHUP until the training loop has saved a checkpoint."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Self

_STOP_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _CallInterrupted(BaseException):
    """Not an `Exception`, so that the interrupted code does not catch it."""


class StopSignalHandler:
    """A context in which a stop signal is recorded instead of ending the process.

    A signal that the process ignores, as under nohup, stays ignored.

    Attributes:
        signal_number: The first signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._is_interruptible = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for signal_number in _STOP_SIGNALS:
                if signal.getsignal(signal_number) != signal.SIG_IGN:
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    @property
    def is_stop_requested(self) -> bool:
        return self.signal_number != 0

    def run_interruptibly[Return](self, function: Callable[[], Return]) -> Return | None:
        """Return `function()`, or None as soon as a signal arrives. `function` must change no state."""
        try:
            try:
                self._is_interruptible = True
                return None if self.is_stop_requested else function()
            finally:
                self._is_interruptible = False
        except _CallInterrupted:
            return None

    def exit_process(self) -> NoReturn:
        """Exit as the signal would have. A rank that received none exits as on SIGTERM."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + (self.signal_number or signal.SIGTERM))

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        self.signal_number = self.signal_number or signal_number
        if self._is_interruptible:
            self._is_interruptible = False
            raise _CallInterrupted
