"""The options that decide what a run trains on besides its corpus, and in which proportions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from ..core.config import Config, Flag
from ..core.errors import InputError
from ..core.training.config import DEFAULT_SMOOTHING
from ..probes.finetune.tasks.registry import GLUE_NAMES, TASK_NAMES, parse_task_name

Sampling = Literal["proportional", "smoothed", "equal"]

MIXTURE_GROUP = "Data mixture"

_DEFAULT_CORPUS_FRACTION = 0.5

CorpusShareOption = Annotated[
    float | None,
    Flag(
        f"The corpus's fraction of the steps, with tasks or --parallel. Default: {_DEFAULT_CORPUS_FRACTION}.",
        "X",
        group=MIXTURE_GROUP,
    ),
    Interval(ge=0, lt=1),
]


@dataclass(frozen=True, kw_only=True)
class SmoothingConfig(Config):
    help_group = MIXTURE_GROUP

    smoothing: Annotated[
        float | None,
        Flag(
            "Sample in proportion to size to this power: 1 is proportional, 0 uniform. "
            f"Default: {DEFAULT_SMOOTHING}.",
            "X",
        ),
        Interval(ge=0, le=1),
    ] = None

    @property
    def smoothing_exponent(self) -> float:
        return float(DEFAULT_SMOOTHING if self.smoothing is None else self.smoothing)


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(SmoothingConfig):
    """Parallel text and supervised tasks. The task options have flags only in `pretrain multitask`.

    Attributes:
        parallel: Each entry is "A,B" or a pair of paths.
        task_data: The `--data` of `pretrain multitask`.
        task_limit: The `--limit` of `pretrain multitask`.
    """

    help_group = MIXTURE_GROUP

    parallel: Annotated[
        Sequence[str | Sequence[str | Path]],
        Flag("Two line-aligned translations, for XLM's TLM. Repeat for several.", "A,B", cli_type=list[str]),
    ] = ()
    corpus_share: CorpusShareOption = None
    tasks: str | Sequence[str] = ()
    leave_out: str | Sequence[str] = ()
    task_data: str | Path | None = None
    task_limit: int | None = None
    sampling: Sampling | None = None

    def validate(self) -> None:
        super().validate()
        has_parallel_text = bool(self.parallel_files)
        if not (self.tasks or has_parallel_text) and (self.sampling, self.corpus_share) != (None, None):
            raise InputError("--sampling and --corpus-share are for tasks or --parallel.")
        if not self.tasks and (self.leave_out or self.task_data or self.task_limit):
            raise InputError("--leave-out and the tasks' data and limit are for tasks, and none is given.")
        if self.tasks and not self.task_names:
            raise InputError("--leave-out leaves no task.")

    @property
    def task_names(self) -> list[str]:
        """The tasks to train on, in canonical order."""
        requested_names, excluded_names = _parse_task_names(self.tasks), _parse_task_names(self.leave_out)
        for name in excluded_names:
            if name not in requested_names:
                raise InputError(f"--leave-out {name} is not among the tasks.")
        return [name for name in TASK_NAMES if name in requested_names and name not in excluded_names]

    @property
    def parallel_files(self) -> list[list[Path]]:
        """The two paths of each parallel text."""
        entries = [self.parallel] if isinstance(self.parallel, str) else self.parallel
        pairs = [entry.split(",") if isinstance(entry, str) else entry for entry in entries]
        if any(len(pair) != 2 for pair in pairs):
            raise InputError("--parallel takes two files, as in en.txt,de.txt.")
        return [[Path(path).expanduser() for path in pair] for pair in pairs]

    @property
    def resolved_sampling(self) -> Sampling | None:
        if self.sampling:
            return self.sampling
        if self.tasks:
            return "proportional"
        return "smoothed" if self.parallel else None

    @property
    def sampling_exponent(self) -> float:
        """Tasks and parallel texts are sampled in proportion to their sizes to this power."""
        exponents = {"proportional": 1.0, "equal": 0.0}
        return exponents.get(self.resolved_sampling or "", self.smoothing_exponent)

    @property
    def corpus_fraction(self) -> float:
        return _DEFAULT_CORPUS_FRACTION if self.corpus_share is None else self.corpus_share

    @property
    def mixture_name_parts(self) -> list[str]:
        """The parts of a run's default name for these options."""
        parts = ["tlm" if self.parallel else None, "multitask" if self.tasks else None, self.sampling]
        return [*filter(None, parts), *(f"without-{name}" for name in _parse_task_names(self.leave_out))]


def _parse_task_names(spec: str | Sequence[str]) -> list[str]:
    """Return the canonical names in comma-separated strings. "all" stands for GLUE's tasks."""
    names: list[str] = []
    for entry in [spec] if isinstance(spec, str) else spec:
        for raw_name in entry.split(","):
            name = parse_task_name(raw_name.strip(), [*TASK_NAMES, "all"])
            names += GLUE_NAMES if name == "all" else [name]
    return names
