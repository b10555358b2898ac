"""The options of `probe qa`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Interval

from ...core.config import Flag
from ...core.endpoint.config import EndpointConfig
from ...core.errors import InputError, suggest_names
from ...core.io.strings import fold_name
from ...core.io.tables import TableConfig, TableSource
from ..config import ProbeConfig
from ..fewshot import EXAMPLE_COUNT_RANGE, ExamplesOption, FewshotSeedOption
from .protocols import BENCHMARK_PROTOCOLS, FILE_PROTOCOL, QaProtocol

MAX_NEW_TOKENS = 8192


@dataclass(frozen=True)
class QaConfig(EndpointConfig, TableConfig, ProbeConfig):
    help_group = "Prompts and generation"

    questions: Annotated[
        TableSource,
        Flag(
            "popqa, nq-open, triviaqa, or a table of question and answers.", "BENCHMARK|FILE", positional=True
        ),
    ]
    _: KW_ONLY
    data: Annotated[
        str | Path | None,
        Flag("The benchmark's file or directory. Default: downloaded.", "PATH", group="Data"),
    ] = None
    limit: Annotated[int | None, Flag("A seeded sample of N questions.", "N", group="Data"), Ge(1)] = None
    num_fewshot: Annotated[
        int | None,
        Flag("Examples before each question. Default: 15 for PopQA, else 0, or 5 with --examples.", "K"),
        EXAMPLE_COUNT_RANGE,
    ] = None
    examples: ExamplesOption = None
    fewshot_seed: FewshotSeedOption = 0
    chat_template: Annotated[bool | None, Flag("Use the chat template. Default: if the model has one.")] = (
        None
    )
    max_new_tokens: Annotated[
        int | None,
        Flag("An answer's maximum length. Default: 15 for PopQA, 32 for a file, else 256.", "N"),
        Interval(ge=1, le=MAX_NEW_TOKENS),
    ] = None

    @property
    def protocol(self) -> QaProtocol:
        """That of the benchmark that `questions` names, or else `FILE_PROTOCOL`."""
        name = fold_name(self.questions) if isinstance(self.questions, str) else None
        matches = (protocol for protocol in BENCHMARK_PROTOCOLS if fold_name(protocol.task) == name)
        return next(matches, FILE_PROTOCOL)

    def validate(self) -> None:
        super().validate()
        for flag, value in {"--device": self.device, "--precision": self.precision}.items():
            if self.endpoint and value != "auto":
                raise InputError(f"{flag} {value} applies to a local model. Omit it with --endpoint.")
        if self.examples is not None and self.num_fewshot == 0:
            raise InputError("--examples has no effect with --num-fewshot 0. Omit one of them.")
        if self.protocol is not FILE_PROTOCOL:
            return
        tasks = [protocol.task for protocol in BENCHMARK_PROTOCOLS]
        if isinstance(self.questions, str) and not Path(self.questions).expanduser().is_file():
            hint = suggest_names(self.questions, tasks) or f" The benchmarks: {', '.join(tasks)}."
            raise InputError(f"There is no benchmark or file {self.questions}.{hint}")
        if self.data is not None:
            raise InputError(f"--data applies to {', '.join(tasks)}. Omit it with a table of questions.")
