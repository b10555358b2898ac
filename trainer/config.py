"""The options of a pretraining run, and the recipes that supply their defaults."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from annotated_types import Ge, Gt, Interval

from ..core.config import OUTPUT_GROUP, RUNTIME_GROUP, Config, Flag
from ..core.errors import InputError
from ..core.options import DEFAULT_RUNS_DIRECTORY, SEED_RANGE, DeviceConfig, RunsOption
from ..core.training.config import MAX_STEPS, MonitoringConfig, OptimizerConfig, Schedule, Truncation
from ..probes.lama.config import ProtocolName
from .masking_config import MaskingConfig, TokenSelectionConfig
from .mixture_config import MixtureConfig, SmoothingConfig

Arm = Literal["uu", "uw", "vu", "vw", "uu19"]
ModelSize = Literal["tiny", "mini", "small", "base", "large"]
Architecture = Literal["bert", "albert"]

MAX_POSITIONS = 512  # the position embeddings of a model trained from scratch
HEAD_SIZE = 64
MAX_LENGTH = 2**15  # for a model without a position limit
MAX_STEP_TOKENS = 2**26

CORPUS_GROUP, MODEL_GROUP = "Corpus", "Model"


class ModelDimensions(NamedTuple):
    layers: int
    width: int
    architecture: Architecture = "bert"

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE


MODEL_DIMENSIONS: dict[ModelSize, ModelDimensions] = {
    "tiny": ModelDimensions(2, 128),
    "mini": ModelDimensions(4, 256),
    "small": ModelDimensions(4, 512),
    "base": ModelDimensions(12, 768),
    "large": ModelDimensions(24, 1024),
}


@dataclass(frozen=True, kw_only=True)
class PretrainRecipe:
    """The values of the options whose defaults depend on the model's size. Studies store these fields."""

    batch_size: int = 32
    epochs: float = 3
    length: int = 128
    cut: Truncation = "whole"
    learning_rate: float
    warmup: float = 0.06
    schedule: Schedule = "linear"
    weight_decay: float = 0.01
    clip: float = 1.0

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(**{field.name: getattr(self, field.name) for field in fields(OptimizerConfig)})


# At `base`, what the paper does not specify follows its authors' code: no warm-up and no weight decay.
RECIPES: dict[ModelSize | None, PretrainRecipe] = {
    "tiny": PretrainRecipe(learning_rate=2e-3),
    "mini": PretrainRecipe(learning_rate=1e-3),
    "small": PretrainRecipe(learning_rate=5e-4),
    "base": PretrainRecipe(
        batch_size=128, epochs=10, cut="first", learning_rate=5e-5, warmup=0, weight_decay=0
    ),
    "large": PretrainRecipe(batch_size=128, epochs=10, cut="first", learning_rate=5e-5, weight_decay=0),
    None: PretrainRecipe(learning_rate=5e-5),  # continued pretraining
}


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig(Config):
    """The model of a run from scratch."""

    help_group = MODEL_GROUP

    size: Annotated[
        ModelSize | None, Flag("The size of a model from scratch. Default: base on a GPU, mini on a CPU.")
    ] = None
    architecture: Annotated[
        Architecture | None,
        Flag("The family of a model from scratch, for the mlm objectives. Default: bert."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SequenceConfig(Config):
    """How documents become sequences, and the seed of their order and masks."""

    help_group = CORPUS_GROUP

    length: Annotated[int | None, Flag("Tokens in a sequence, with the special ones. Default: 128.", "N")] = (
        None
    )
    cut: Annotated[
        Truncation | None,
        Flag("Use a document's first sequence, or all. Default: whole; first at base and large."),
    ] = None
    seed: Annotated[
        int,
        Flag("The seed of the initial weights, data order, masks and dropout.", "S", group=RUNTIME_GROUP),
        SEED_RANGE,
    ] = 0


@dataclass(frozen=True, kw_only=True)
class HyperparameterConfig(Config):
    """The optimization options. One that is None takes the recipe's value."""

    help_group = "Optimization"

    steps: Annotated[
        int | None, Flag("Optimizer steps, instead of --epochs.", "N"), Interval(ge=0, le=MAX_STEPS)
    ] = None
    epochs: Annotated[
        float | None, Flag("Passes over the data. Default: 3; 10 at base and large.", "X"), Gt(0)
    ] = None
    batch_size: Annotated[
        int | None,
        Flag("Sequences in a step, over all ranks. Default: 32; 128 at base and large.", "N"),
        Ge(1),
    ] = None
    accumulate: Annotated[
        int | None,
        Flag("Gradient accumulation: micro-batches for each rank. Default: by memory.", "N"),
        Ge(1),
    ] = None
    learning_rate: Annotated[
        float | None, Flag("The peak learning rate. Default: by size; 5e-5 at base and with --from.", "X")
    ] = None
    warmup: Annotated[
        float | None,
        Flag("Warm-up steps, or below 1 a fraction of all steps. Default: 0 at base, otherwise 0.06.", "X"),
    ] = None
    schedule: Annotated[
        Schedule | None, Flag("The learning rate schedule after the warm-up. Default: linear, to 0.")
    ] = None
    weight_decay: Annotated[
        float | None, Flag("AdamW's weight decay. Default: 0.01; 0 at base and large.", "X")
    ] = None
    clip: Annotated[float | None, Flag("The maximum gradient norm; 0 for no clipping. Default: 1.", "X")] = (
        None
    )
    dropout: Annotated[
        float | None,
        Flag("The dropout rate. Default: 0.1, or with --from the model's.", "X"),
        Interval(ge=0, lt=1),
    ] = None

    def validate(self) -> None:
        super().validate()
        if self.steps is not None and self.epochs is not None:
            raise InputError("Pass --steps or --epochs, not both.")


@dataclass(frozen=True, kw_only=True)
class LamaEvaluationConfig(Config):
    help_group = "LAMA during training"

    lama_every: Annotated[int | None, Flag("Log LAMA's scores every N steps.", "N"), Ge(1)] = None
    lama_protocol: Annotated[ProtocolName | None, Flag("LAMA's protocol. Default: paper.")] = None
    lama_limit: Annotated[int | None, Flag("A seeded sample of N rows of each relation.", "N"), Ge(1)] = None
    data: Annotated[str | Path | None, Flag("LAMA's data directory. Default: downloaded.", "PATH|sample")] = (
        None
    )

    def validate(self) -> None:
        super().validate()
        if self.lama_every is None and {self.data, self.lama_protocol, self.lama_limit} != {None}:
            raise InputError(
                "--data, --lama-protocol and --lama-limit are for --lama-every, which is not given."
            )


@dataclass(frozen=True, kw_only=True)
class CommonTrainingConfig(
    DeviceConfig,
    MonitoringConfig,
    HyperparameterConfig,
    SmoothingConfig,
    TokenSelectionConfig,
    SequenceConfig,
):
    """The options that `pretrain run`, `distil` and `multitask` all have."""

    help_group = MonitoringConfig.help_group

    held_out: Annotated[
        int | None,
        Flag(
            "Sequences held out for the validation loss. Default: 2%, and at most 256.",
            "N",
            group=CORPUS_GROUP,
        ),
        Ge(0),
    ] = None
    eval_every: Annotated[
        int | None,
        Flag("Steps between held-out evaluations. Default: 5% of the steps, and at least 100.", "N"),
        Ge(1),
    ] = None
    compile: Annotated[bool, Flag("Use torch.compile and Triton on a GPU.", group=RUNTIME_GROUP)] = False
    name: Annotated[
        str | None,
        Flag("The run's name. Default: as in vw, vw-t5 or, with seed 1, vw-s1.", "NAME", group=OUTPUT_GROUP),
    ] = None
    runs: RunsOption = DEFAULT_RUNS_DIRECTORY

    @property
    def runs_directory(self) -> Path:
        return Path(self.runs).expanduser()


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(
    LamaEvaluationConfig, CommonTrainingConfig, MixtureConfig, MaskingConfig, ArchitectureConfig
):
    """The options of `pretrain run`, without its arm, corpus, tokenizer, start model and relevance table."""

    def validate(self) -> None:
        super().validate()
        if self.parallel and (self.objective != "mlm" or self.pack):
            raise InputError("--parallel is for --objective mlm, without --pack.")
        recipe = self.resolve_recipe(None)
        if recipe.batch_size * recipe.length > MAX_STEP_TOKENS:
            raise InputError(f"--batch-size times --length may be {MAX_STEP_TOKENS:,} at most.")
        _ = recipe.optimizer_config  # its constructor validates the optimizer's options

    def resolve_recipe(self, size: ModelSize | None) -> PretrainRecipe:
        """Return the recipe for `size`, overridden by the options that are set. None is for `--from`."""
        values = {field.name: getattr(self, field.name) for field in fields(PretrainRecipe)}
        return replace(RECIPES[size], **{name: value for name, value in values.items() if value is not None})

    def get_run_name(self, arm: Arm | None) -> str:
        """Return `name`, or else a name built from the options. `arm` is None for a run without a corpus."""
        if self.name is not None:
            return self.name
        parts = [
            arm,
            "albert" if self.architecture == "albert" else None,
            *(self.masking_name_parts if arm else []),
            *self.mixture_name_parts,
            f"s{self.seed}" if self.seed else None,
        ]
        return "-".join(part for part in parts if part)
