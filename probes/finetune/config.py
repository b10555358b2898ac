"""The options of `probe glue` and `probe squad`, and the default recipes (Table 5 of Sadeq et al.)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from annotated_types import Ge, Gt, Interval

from ...core.config import OUTPUT_GROUP, RUNTIME_GROUP, Flag, get_option_specs
from ...core.corpus.sources import split_language
from ...core.errors import InputError
from ...core.io.tables import TableConfig
from ...core.training.config import MAX_STEPS, MonitoringConfig, OptimizerConfig
from ..config import ProbeConfig

GlueName = Literal["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]
SquadName = Literal["v1", "v2"]

MIN_LENGTH = 32

_DATA_GROUP, _MODE_GROUP = "Data", "Mode"


@dataclass(frozen=True, kw_only=True)
class FinetuneRecipe:
    """Training hyperparameters. The field names are stored in `settings` and hashed into result keys."""

    epochs: float
    batch_size: int
    learning_rate: float
    length: int
    steps: int | None = None
    warmup: float = 0.0
    weight_decay: float = 0.01

    def build_optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(
            learning_rate=self.learning_rate,
            warmup=self.warmup,
            schedule="linear",
            weight_decay=self.weight_decay,
            clip=1.0,
        )


GLUE_RECIPE = FinetuneRecipe(epochs=3.0, batch_size=32, learning_rate=2e-5, length=128)
SQUAD_RECIPE = FinetuneRecipe(epochs=2.0, batch_size=12, learning_rate=3e-5, length=384)

_TRAINING_OPTIONS = {field.name for field in fields(FinetuneRecipe)} - {"length"} | {
    "train_limit",
    "accumulate",
}


@dataclass(frozen=True, kw_only=True)
class BaseFinetuneConfig(ProbeConfig):
    """The options that GLUE and SQuAD share. A hyperparameter that is None takes the recipe's value."""

    help_group = "Training"

    data: Annotated[
        str | Path | None,
        Flag(
            "The directory of the original files, or one file to score. Default: downloaded.",
            "PATH|sample",
            group=_DATA_GROUP,
        ),
    ] = None
    limit: Annotated[
        int | None, Flag("A seeded sample of N dev rows and N training rows.", "N", group=_DATA_GROUP), Ge(1)
    ] = None
    train_limit: Annotated[
        int | None, Flag("The number of training rows; overrides --limit.", "N", group=_DATA_GROUP), Ge(1)
    ] = None
    transfer: Annotated[
        str | Sequence[str],
        Flag(
            "Also evaluate on this file, in the task's format. Repeatable.", "[NAME=]FILE", group=_DATA_GROUP
        ),
    ] = ()

    eval_only: Annotated[bool, Flag("Evaluate a model that is already fine-tuned.", group=_MODE_GROUP)] = (
        False
    )
    as_text: Annotated[
        bool | None, Flag("Use the text-to-text format. Default: for T5 only.", group=_MODE_GROUP)
    ] = None

    epochs: Annotated[
        float | None, Flag("Training epochs. Default: 3 for GLUE, 2 for SQuAD.", "X"), Gt(0)
    ] = None
    steps: Annotated[
        int | None, Flag("Optimizer steps, instead of --epochs.", "N"), Interval(ge=1, le=MAX_STEPS)
    ] = None
    batch_size: Annotated[
        int | None, Flag("The batch size over all ranks. Default: 32 for GLUE, 12 for SQuAD.", "N"), Ge(1)
    ] = None
    learning_rate: Annotated[
        float | None, Flag("The peak learning rate. Default: 2e-5 for GLUE, 3e-5 for SQuAD.", "X"), Gt(0)
    ] = None
    warmup: Annotated[
        float | None, Flag("Warm-up steps or, below 1, a fraction of all steps. Default: 0.", "X"), Ge(0)
    ] = None
    weight_decay: Annotated[float | None, Flag("AdamW's weight decay. Default: 0.01.", "X"), Ge(0)] = None
    length: Annotated[
        int | None,
        Flag("Maximum tokens, up to the model's limit. Default: 128 for GLUE, 384 for SQuAD.", "N"),
        Ge(MIN_LENGTH),
    ] = None

    accumulate: Annotated[
        int | None, Flag("Micro-batches per step, to save memory.", "N", group=RUNTIME_GROUP), Ge(1)
    ] = None
    keep_model: Annotated[
        bool, Flag("Keep the fine-tuned model in the run's directory.", group=OUTPUT_GROUP)
    ] = False
    save_every: Annotated[
        int | None,
        Flag("Steps between checkpoints. Default: by elapsed time.", "N", group=OUTPUT_GROUP),
        Ge(1),
    ] = None

    def validate(self) -> None:
        super().validate()
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give --steps or --epochs, not both.")
        if self.keep_model and self.runs is None:
            raise InputError("`keep_model` needs `runs`, the directory in which the model is kept.")
        if self.eval_only:
            self._reject_training_options("--eval-only")
        self.resolve_recipe(GLUE_RECIPE).build_optimizer_config()  # validates --warmup

    def _reject_training_options(self, mode_flag: str) -> None:
        if self.keep_model:
            raise InputError(f"{mode_flag} trains nothing, so there is no model to keep. Omit --keep-model.")
        for spec in get_option_specs(BaseFinetuneConfig):
            if spec.name in _TRAINING_OPTIONS and getattr(self, spec.name) is not None:
                raise InputError(f"{mode_flag} trains nothing. Omit {spec.label}.")

    def resolve_recipe(self, defaults: FinetuneRecipe) -> FinetuneRecipe:
        """Return `defaults` with the hyperparameters that this config sets."""
        overrides: dict[str, Any] = {}
        for name, field_type in get_type_hints(FinetuneRecipe).items():
            if (value := getattr(self, name)) is not None:
                # 3 and 3.0 epochs must hash to the same result key.
                overrides[name] = float(value) if field_type is float else value
        return replace(defaults, **overrides)

    def parse_transfer_paths(self) -> dict[str, Path]:
        """Return the absolute path of each `transfer` file by name. The default name is the file's stem."""
        paths: dict[str, Path] = {}
        for argument in [self.transfer] if isinstance(self.transfer, str | Path) else self.transfer:
            name, path = split_language(argument)
            name = name or Path(path).name.partition(".")[0]
            if name in paths:
                raise InputError(f"Two --transfer files have the name {name}. Name them, as in de=PATH.")
            paths[name] = Path(path).expanduser().absolute()
        return paths

    def build_monitoring_config(self) -> MonitoringConfig:
        return MonitoringConfig(save_every=self.save_every, progress=self.progress)


@dataclass(frozen=True, kw_only=True)
class GlueConfig(BaseFinetuneConfig, TableConfig):
    """The options of `probe glue`. `zero_shot` implies `eval_only`."""

    help_group = _MODE_GROUP

    labels: Annotated[
        str | Sequence[str] | None,
        Flag(
            "--eval-only: the classes of the model's outputs, if its config lacks them.", "A,B", cli_type=str
        ),
    ] = None
    zero_shot: Annotated[bool, Flag("Score each class's label word, without training.")] = False
    template: Annotated[
        str | None, Flag("--zero-shot: a template with [X], or [X1] and [X2], and [Y].", "TEXT")
    ] = None
    label_words: Annotated[
        str | Sequence[str] | Mapping[str, str | Sequence[str]] | None,
        Flag("--zero-shot: repeat for each class, or give A,B in the order of the classes.", "CLASS=WORD"),
    ] = None

    def __post_init__(self) -> None:
        if self.zero_shot:
            object.__setattr__(self, "eval_only", True)
        super().__post_init__()

    def validate(self) -> None:
        if self.zero_shot:  # first, so that the error names the flag that was given
            self._reject_training_options("--zero-shot")
        super().validate()
        if self.labels is not None and not self.eval_only:
            raise InputError("--labels is for --eval-only.")
        if not self.zero_shot and (self.template is not None or self.label_words is not None):
            raise InputError("--template and --label-words are for --zero-shot.")
        if self.zero_shot and (self.as_text is not None or self.labels is not None):
            raise InputError("--zero-shot takes neither --as-text nor --labels.")


@dataclass(frozen=True, kw_only=True)
class SquadConfig(BaseFinetuneConfig):
    """The options of `probe squad`."""

    help_group = "Answer extraction"

    stride: Annotated[
        int | None,
        Flag("Tokens by which adjacent windows overlap. Default: 128, or a third of a window.", "N"),
        Ge(0),
    ] = None
    threshold: Annotated[
        float | None,
        Flag("v2: the margin by which the no-answer score must exceed the best span's. Default: 0.", "X"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(SquadConfig, GlueConfig):
    """The options of both commands, under the same names. Each task rejects those that do not apply."""
