"""The options of `relevance build` and `relevance show`."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge

from ..core.config import OUTPUT_GROUP, RUNTIME_GROUP, Config, Flag
from ..core.corpus import Corpus
from ..core.errors import InputError
from ..core.options import CORPUS_HELP, MemoryOption, OptionalRunsOption
from ..core.relevance.settings import RelevanceSettings
from ..core.system import parse_size

type CorpusInput = Corpus | str | Path | Iterable[str]


@dataclass(frozen=True)
class RelevanceBuildConfig(RelevanceSettings):
    corpus: Annotated[CorpusInput, Flag(CORPUS_HELP, "CORPUS...", positional=True, cli_type=list[str])]
    tokenizer: Annotated[
        Any, Flag("A Hub id, a directory, a run's name or a tokenizer.json.", "T", cli_type=str)
    ]
    _: KW_ONLY
    memory: MemoryOption = None
    threads: Annotated[
        int | None,
        Flag("Threads for counting co-occurrences. Default: all cores.", "N", group=RUNTIME_GROUP),
        Ge(1),
    ] = None
    runs: OptionalRunsOption = None
    progress: bool = True

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    @property
    def runs_directory(self) -> Path | None:
        return None if self.runs is None else Path(self.runs).expanduser()

    def validate(self) -> None:
        super().validate()
        if self.memory is not None:
            parse_size(self.memory)


@dataclass(frozen=True, kw_only=True)
class RelevanceShowConfig(Config):
    file: Annotated[Path, Flag("A table from relevance build.", "FILE.parquet", positional=True)]
    sentence: Annotated[
        str | None, Flag("Show this text's tokens instead of the overview.", "[SENTENCE]", positional=True)
    ] = None
    top: Annotated[int, Flag("Tokens at each end of the ranking.", "N"), Ge(1)] = 15
    corpus: Annotated[
        Sequence[str], Flag("Add the sentence's PMI matrix in this corpus. Repeat for several.", "CORPUS")
    ] = ()
    image: Annotated[
        Path | None, Flag("Also draw the sentence, as PNG, PDF or SVG.", "FILE", group=OUTPUT_GROUP)
    ] = None
    memory: MemoryOption = None

    def validate(self) -> None:
        super().validate()
        if self.sentence is None and (self.corpus or self.image):
            raise InputError("--corpus and --image need a sentence. Give one after the table's path.")
