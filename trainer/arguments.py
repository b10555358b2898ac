"""The parameters of `pretrain`, `preview`, `distil` and `multitask`, and of their commands."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Gt, Interval
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.config import OUTPUT_GROUP, Flag
from ..core.corpus import Corpus
from ..core.errors import InputError
from ..core.options import CORPUS_HELP
from .config import (
    CORPUS_GROUP,
    MODEL_GROUP,
    ArchitectureConfig,
    Arm,
    CommonTrainingConfig,
    LamaEvaluationConfig,
    PretrainConfig,
)
from .masking_config import OBJECTIVE_GROUP, NoiseOption
from .mixture_config import CorpusShareOption, Sampling
lazy from ..core.relevance.table import RelevanceTable

# Aliases are evaluated lazily, so a field of these types imports nothing.
type CorpusInput = Corpus | str | Path | Iterable[str]
type ModelInput = str | Path | PreTrainedModel
type TokenizerInput = str | Path | PreTrainedTokenizerBase
type RelevanceInput = str | Path | RelevanceTable

DEFAULT_EXAMPLE_COUNT = 3

_ARM_HELP = (
    "Uniform or variable masking, then a uniform or weighted loss. "
    "uu19 is uu at the variable arms' mean rate."
)
_CORPUS_FLAG = Flag(f"{CORPUS_HELP} Repeat for several.", "CORPUS", group=CORPUS_GROUP, cli_type=list[str])

TokenizerOption = Annotated[
    TokenizerInput | None,
    Flag("A Hub id, a directory or a run's name. Default: that of --from.", "T", group=MODEL_GROUP),
]
StartOption = Annotated[
    ModelInput | None,
    Flag(
        "Continue pretraining a Hub id, ID@REVISION, a directory, an adapter or a run's name.",
        "MODEL",
        name="--from",
        group=MODEL_GROUP,
    ),
]
RelevanceOption = Annotated[
    RelevanceInput | None,
    Flag("A relevance table. Default: one built from the training text.", "FILE", group=CORPUS_GROUP),
]
ExamplesOption = Annotated[
    int, Flag("How many sequences to show.", "N", group=OUTPUT_GROUP), Interval(ge=1, le=1000)
]


@dataclass(frozen=True)
class PretrainInputs:
    """What a run reads. `corpus` may be None in a run on tasks alone."""

    arm: Annotated[Arm, Flag(_ARM_HELP, positional=True)]
    corpus: Annotated[CorpusInput | None, _CORPUS_FLAG]
    tokenizer: TokenizerOption = None
    _: KW_ONLY
    start_from: StartOption = None
    relevance: RelevanceOption = None


@dataclass(frozen=True, kw_only=True)
class PretrainArguments(PretrainConfig, PretrainInputs):
    def validate(self) -> None:
        super().validate()
        if self.start_from is None and self.tokenizer is None:
            raise InputError("Pass --tokenizer, or --from a model that has one.")
        if self.start_from is not None and self.size is not None:
            raise InputError("Pass --size or --from, not both.")
        if self.start_from is not None and self.architecture is not None:
            raise InputError("Pass --architecture or --from, not both.")
        if isinstance(self.relevance, str | Path) and not Path(self.relevance).expanduser().is_file():
            raise InputError(
                f"There is no file {self.relevance}. Create one with relevance build, or omit --relevance."
            )
        if self.corpus is None:
            self._validate_without_corpus()

    def _validate_without_corpus(self) -> None:
        if not self.tasks:
            raise InputError("Pass a --corpus.")
        if (
            self.arm != "uu"
            or self.relevance
            or self.has_masking_options
            or self.parallel
            or self.corpus_share
        ):
            raise InputError(
                "An arm, a table, masking and --corpus-share are for a --corpus, and none is given."
            )
        if self.held_out is not None or self.cut is not None:
            raise InputError("--held-out and --cut are for a --corpus, and none is given.")


@dataclass(frozen=True, kw_only=True)
class PreviewArguments(PretrainArguments):
    examples: ExamplesOption = DEFAULT_EXAMPLE_COUNT

    def _validate_without_corpus(self) -> None:
        raise InputError("Pass a --corpus.")


@dataclass(frozen=True)
class DistilArguments(LamaEvaluationConfig, CommonTrainingConfig):
    help_group = "Distillation"

    arm: Annotated[Arm, Flag(_ARM_HELP, positional=True, cli_default="uu")]
    corpus: Annotated[CorpusInput, _CORPUS_FLAG]
    teacher: Annotated[ModelInput, Flag("The teacher: a Hub id, a directory or a run's name.", "MODEL")]
    tokenizer: TokenizerInput | None = None
    _: KW_ONLY
    start_from: Annotated[
        ModelInput | None, Flag("A student with the teacher's vocabulary.", "MODEL", name="--from")
    ] = None
    layers: Annotated[
        int | None,
        Flag("How many of the teacher's layers the student starts from. Default: half.", "N"),
        Ge(1),
    ] = None
    temperature: Annotated[float, Flag("The softmax temperature of both models.", "T"), Gt(0)] = 2.0
    relevance: RelevanceOption = None

    def validate(self) -> None:
        super().validate()
        if self.layers is not None and self.start_from is not None:
            raise InputError("Pass --layers or --from a student, not both.")


@dataclass(frozen=True)
class MultitaskArguments(CommonTrainingConfig, ArchitectureConfig):
    help_group = "Tasks"

    tasks: Annotated[
        str | Sequence[str],
        Flag("GLUE's tasks by name or all, and SQuAD's v1 or v2.", "TASK...", positional=True),
    ]
    tokenizer: TokenizerOption = None
    _: KW_ONLY
    start_from: StartOption = None
    leave_out: Annotated[str | Sequence[str], Flag("A task to exclude. Repeat for several.", "TASK")] = ()
    data: Annotated[
        str | Path | None,
        Flag("GLUE's directory, or the parent of glue and squad. Default: downloaded.", "PATH|sample"),
    ] = None
    limit: Annotated[int | None, Flag("A random sample of N training rows of each task.", "N"), Ge(1)] = None
    sampling: Annotated[
        Sampling | None, Flag("How a task's size sets its fraction of the steps. Default: proportional.")
    ] = None
    corpus: Annotated[
        CorpusInput | None,
        Flag(
            "Also pretrain on this corpus. Repeat for several.",
            "CORPUS",
            group=CORPUS_GROUP,
            cli_type=list[str],
        ),
    ] = None
    corpus_share: CorpusShareOption = None
    relevance: RelevanceOption = None
    arm: Annotated[Arm, Flag("The arm for --corpus.", group=OBJECTIVE_GROUP)] = "uu"
    objective: Annotated[
        str | type | None,
        Flag(
            "Default: mlm, or with --from the first one that supports the model.",
            "NAME",
            group=OBJECTIVE_GROUP,
        ),
    ] = None
    noise: NoiseOption = None

    def validate(self) -> None:
        super().validate()
        if not self.tasks:
            raise InputError("Pass at least one task.")
