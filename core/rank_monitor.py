"""Tells every rank which rank failed and why, whatever its main thread is doing."""

import os
import socket
from contextlib import suppress
from enum import IntEnum, auto
from operator import attrgetter
from threading import Event
from typing import Any, NamedTuple

import typer

from .errors import FactlabError, RankError, iterate_causes, summarize_error
from .logs import get_logger
from .rank_messages import receive_object, send_object
from .system import start_daemon

logger = get_logger(__name__)

_HEARTBEAT_SECONDS = 0.25
# After another rank's failure, a main thread that is blocked in NCCL or in a long call has this long to stop.
_EXIT_TIMEOUT_SECONDS = 10
_LOST_CAUSE = "it was killed, perhaps for lack of memory, or its node is unreachable."


class RankState(IntEnum):
    """In ascending order of precedence. A lost rank causes errors on the others, so it comes last."""

    FINISHED = auto()
    RUNNING = auto()
    INTERRUPTED = auto()
    FAILED = auto()
    LOST = auto()


class RankStatus(NamedTuple):
    state: RankState
    rank: int
    host: str = "an unknown host"
    cause: str = ""

    def to_error(self) -> RankError:
        return RankError(
            f"Rank {self.rank} on {self.host} stopped: {self.cause} "
            "Saved shards and checkpoints are kept. Run the command again to resume."
        )


class RankMonitor:
    """Exchanges heartbeats on a background thread, until all ranks have finished or one has failed.

    Each rank sends its status to rank 0, which replies with the status that has the highest precedence.
    `group` is a gloo group for this purpose only. A rank that is silent for its timeout counts as lost.
    """

    def __init__(self, rank: int, world_size: int, group: Any) -> None:
        self._group = group
        self._status = RankStatus(RankState.RUNNING, rank, socket.gethostname())
        other_ranks = range(1, world_size) if rank == 0 else [0]
        self._other_statuses = {
            other_rank: RankStatus(RankState.RUNNING, other_rank) for other_rank in other_ranks
        }
        self._failure: RankStatus | None = None
        self._has_ended = Event()
        self._heartbeats = start_daemon(self._run_heartbeats)

    @property
    def has_failed(self) -> bool:
        """Whether this rank is leaving with an exception."""
        return self._status.state > RankState.RUNNING

    def raise_if_failed(self) -> None:
        """Raise `RankError` if any rank has failed."""
        if self._failure:
            raise self._failure.to_error()

    def finish(self) -> None:
        """Wait for all ranks to finish. Raise `RankError` if one fails first."""
        self._end(RankState.FINISHED, "")
        self.raise_if_failed()

    def report_error(self, error: BaseException) -> None:
        """Tell the other ranks of `error`. Raise `RankError` if another rank's failure has caused it."""
        cause = _describe_error(error)
        self._end(RankState.FAILED if cause else RankState.INTERRUPTED, cause or "it was interrupted.")
        failure = self._failure
        if failure is None or failure.rank == self._status.rank:
            return
        # gloo and NCCL raise `RuntimeError` for a closed connection, and torchrun sends SIGTERM.
        if isinstance(error, RuntimeError) or (not cause and failure.state > RankState.INTERRUPTED):
            raise failure.to_error() from error

    def _end(self, state: RankState, cause: str) -> None:
        self._status = self._status._replace(state=state, cause=cause)
        self._has_ended.set()
        self._heartbeats.result()

    def _run_heartbeats(self) -> None:
        while (status := self._exchange_statuses()).state == RankState.RUNNING:
            self._has_ended.wait(_HEARTBEAT_SECONDS)
        if status.state == RankState.FINISHED:
            return
        # A rank may have died after its last heartbeat, and so have caused the error in `status`.
        self._failure = max(status, self._exchange_statuses(), key=attrgetter("state"))
        if not self._has_ended.wait(_EXIT_TIMEOUT_SECONDS):
            logger.error(f"Error: {self._failure.to_error()}")
            os._exit(2)

    def _exchange_statuses(self) -> RankStatus:
        if self._status.rank > 0:
            self._send_status(self._status)
            self._receive_statuses()
            return self._other_statuses[0]
        self._receive_statuses()
        status = max([self._status, *self._other_statuses.values()], key=attrgetter("state"))
        self._send_status(status)
        return status

    def _send_status(self, status: RankStatus) -> None:
        for other_rank in self._other_statuses:
            with suppress(RuntimeError):  # the next receive finds that `other_rank` is lost
                send_object(status, other_rank, self._group)

    def _receive_statuses(self) -> None:
        for other_rank, previous_status in self._other_statuses.items():
            try:
                self._other_statuses[other_rank] = receive_object(other_rank, self._group)
            except RuntimeError:
                lost_status = RankStatus(RankState.LOST, other_rank, cause=_LOST_CAUSE)
                if previous_status.rank == other_rank:
                    lost_status = lost_status._replace(host=previous_status.host)
                self._other_statuses[other_rank] = lost_status


def _describe_error(error: BaseException) -> str:
    """Return the message of `error` or of the error behind a command's exit, or "" for an interruption."""
    for cause in iterate_causes(error):
        if isinstance(cause, KeyboardInterrupt):
            break
        if isinstance(cause, FactlabError):
            return str(cause)
        if not isinstance(cause, SystemExit | typer.Exit):
            name, summary = type(cause).__name__, summarize_error(cause)
            return f"{name}." if summary == name else f"{name}: {summary}."
    return ""
