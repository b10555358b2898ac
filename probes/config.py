"""The options that all probes share, and the arguments that name their models."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.config import Flag
from ..core.errors import InputError
from ..core.models.source import ModelSource, ModelSpec
from ..core.options import SEED_RANGE, DeviceConfig, OptionalRunsOption
from ..core.runs import check_run_name

# Aliases are evaluated lazily, so a field of these types does not import transformers.
type Model = str | Path | PreTrainedModel
type Tokenizer = PreTrainedTokenizerBase

MODELS_FLAG = Flag(
    "A Hub id, ID@REVISION, a directory, an adapter, a run's name or a quoted pattern. Repeat for several.",
    "MODEL",
    name="--model",
)

SeedsOption = Annotated[
    Sequence[int],
    Flag("Repeat for a mean and a standard deviation. Default: 0.", "S", name="--seed"),
    SEED_RANGE,
]


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(DeviceConfig):
    """The base of every probe's config: where it runs, and where its results are saved."""

    runs: OptionalRunsOption = None
    progress: bool = True

    @property
    def runs_directory(self) -> Path | None:
        return None if self.runs is None else Path(self.runs).expanduser()


@dataclass(frozen=True)
class MultiModelArguments:
    """Several models. One in memory is a `(model, tokenizer)` pair."""

    models: Annotated[Sequence[ModelSpec], MODELS_FLAG]
    _: KW_ONLY
    names: Annotated[
        Sequence[str] | None, Flag("The run's name; one for each --model.", "NAME", name="--name")
    ] = None

    def resolve_models(self, runs_directory: Path | None) -> dict[str, ModelSource]:
        """Return each model's source by the name of its run. No model is loaded."""
        groups = ModelSource.find_groups(self.models, runs_directory)
        is_in_memory = any(source.in_memory for group in groups for source in group)
        if runs_directory and self.names is None and is_in_memory:
            raise InputError(
                "A model in memory may differ from the checkpoint it was loaded from. "
                "To save its results, pass `name`."
            )
        return self.assign_names(groups)

    def assign_names(self, groups: Sequence[Sequence[ModelSource]]) -> dict[str, ModelSource]:
        """Return each source by the name of its run. `groups` has the sources of each of `models`."""
        sources = [source for group in groups for source in group]
        names = list(self.names or [source.default_name for source in sources])
        if len(names) == len(groups) < len(sources):  # a pattern's name is the prefix of its runs' names
            names = [
                f"{name}-{source.default_name}" if len(group) > 1 else name
                for name, group in zip(names, groups, strict=True)
                for source in group
            ]
        if len(names) != len(sources):
            raise InputError(
                f"There are {len(sources)} models and {len(names)} names. Give one --name for each --model."
            )
        for name in names:
            check_run_name(name)
            if names.count(name) > 1:
                raise InputError(f"Two runs would be named {name!r}. Give one --name for each --model.")
        return dict(zip(names, sources, strict=True))


@dataclass(frozen=True)
class SingleModelArguments:
    """One model: a Hub id, a directory or a run's name, or a model in memory with its tokenizer."""

    model: Model
    tokenizer: Tokenizer | None = None
    _: KW_ONLY
    name: str | None = None

    def to_multi_model(self) -> MultiModelArguments:
        names = None if self.name is None else [self.name]
        if not isinstance(self.model, str | Path):
            spec: Any = self.model if self.tokenizer is None else (self.model, self.tokenizer)
            return MultiModelArguments([spec], names=names)
        if self.tokenizer is not None:
            raise InputError(
                f"Model {self.model} is loaded with its tokenizer. Pass `tokenizer` only with a loaded model."
            )
        return _OneModelArguments([self.model], names=names)


class _OneModelArguments(MultiModelArguments):
    def resolve_models(self, runs_directory: Path | None) -> dict[str, ModelSource]:
        ModelSource.find(self.models[0], runs_directory)  # raises for a pattern with several matches
        return super().resolve_models(runs_directory)
