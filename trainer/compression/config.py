"""The options of `pretrain shrink`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Interval

from ...core.config import OUTPUT_GROUP, Config, Flag
from ...core.corpus import Corpus
from ...core.errors import InputError
from ...core.options import CORPUS_HELP, DEFAULT_RUNS_DIRECTORY, DeviceConfig, RunsOption
from ..config import Arm

_FRACTION = Interval(gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class PruningConfig(Config):
    """The options that determine the compressed model. The field names are keys of its stored summary."""

    help_group = "Pruning"

    layers: Annotated[int | None, Flag("Keep this many layers, evenly spaced.", "N"), Ge(1)] = None
    keep_heads: Annotated[
        float | None, Flag("The fraction of attention heads to keep. The rest are zeroed.", "X"), _FRACTION
    ] = None
    keep_units: Annotated[
        float | None, Flag("The fraction of feed-forward units to keep.", "X"), _FRACTION
    ] = None
    rank: Annotated[int | None, Flag("Truncate the word embeddings' SVD to this rank.", "N"), Ge(1)] = None
    arm: Annotated[Arm, Flag("The arm whose loss determines importance.")] = "uu"
    sequences: Annotated[int, Flag("The number of sequences to measure importance on.", "N"), Ge(1)] = 128

    @property
    def name_parts(self) -> list[str]:
        """The suffixes of the default run name, such as "layers6"."""
        values = {
            "layers": self.layers,
            "heads": self.keep_heads,
            "units": self.keep_units,
            "rank": self.rank,
        }
        return [f"{name}{value:g}" for name, value in values.items() if value is not None]

    @property
    def needs_importance(self) -> bool:
        return self.keep_heads is not None or self.keep_units is not None

    def validate(self) -> None:
        super().validate()
        if not self.name_parts:
            raise InputError("Pass at least one of --layers, --keep-heads, --keep-units and --rank.")


@dataclass(frozen=True)
class ShrinkConfig(PruningConfig, DeviceConfig):
    help_group = "Input"

    start_from: Annotated[
        Any, Flag("A Hub id, a directory or a run's name.", "MODEL", name="--from", cli_type=str)
    ]
    tokenizer: Any = None  # of a model in memory
    _: KW_ONLY
    corpus: Annotated[
        Corpus | str | Path | Iterable[str] | None,
        Flag(f"The text to measure importance on. {CORPUS_HELP}", "CORPUS", cli_type=list[str]),
    ] = None
    name: Annotated[
        str | None, Flag("The new run's name. Default: as in MODEL-layers6.", "NAME", group=OUTPUT_GROUP)
    ] = None
    runs: RunsOption = DEFAULT_RUNS_DIRECTORY
    progress: bool = True

    @property
    def runs_directory(self) -> Path:
        return Path(self.runs).expanduser()

    def validate(self) -> None:
        super().validate()
        if self.needs_importance and self.corpus is None:
            raise InputError("--keep-heads and --keep-units measure importance on a text. Pass a --corpus.")
        if not self.needs_importance and (self.corpus is not None or self.arm != "uu"):
            raise InputError("--corpus and --arm are for --keep-heads and --keep-units.")
