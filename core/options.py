"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Interval

from .config import OUTPUT_GROUP, RUNTIME_GROUP, Config, Flag
from .corpus import Corpus, DocumentUnit
from .models.precision import Precision

DEFAULT_RUNS_DIRECTORY = "runs"
CORPUS_HELP = "A file, a directory or hf:NAME[:CONFIG[:SPLIT]]; with a language, as in de=PATH."
SEED_RANGE = Interval(ge=0, lt=2**32)

_RUNS_FLAG = Flag(
    "The directory that holds the runs.", "DIR", group=OUTPUT_GROUP, cli_default=DEFAULT_RUNS_DIRECTORY
)

RunsOption = Annotated[str | Path, _RUNS_FLAG]
OptionalRunsOption = Annotated[str | Path | None, _RUNS_FLAG]  # in Python, None saves nothing
JsonOption = Annotated[bool, Flag("Print JSON, one object per line.", name="--json", group=OUTPUT_GROUP)]
LimitOption = Annotated[int | None, Flag("A seeded sample of N rows of each relation.", "N"), Ge(1)]
MemoryOption = Annotated[
    str | int | None,
    Flag("Memory limit per process, such as 2GB. Default: half of free memory.", "SIZE", group=RUNTIME_GROUP),
]


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Config):
    help_group = RUNTIME_GROUP

    device: Annotated[
        str, Flag("cpu, cuda, cuda:1 and so on; auto selects a GPU if one is available.", "DEVICE")
    ] = "auto"
    precision: Annotated[Precision, Flag("The number format of matrix multiplications.")] = "auto"


@dataclass(frozen=True, kw_only=True)
class CorpusConfig(Config):
    """How a command reads its corpus. In Python these are the keywords of `Corpus`."""

    help_group = "Corpus"

    text_column: Annotated[str, Flag("The text column of JSON Lines, Parquet or a dataset.", "NAME")] = "text"
    document: Annotated[
        DocumentUnit, Flag("What forms a document. auto: a row, an article, a line or a wrapped paragraph.")
    ] = "auto"

    def open_corpus(self, sources: list[str]) -> Corpus:
        return Corpus(*sources, text_column=self.text_column, document=self.document)
