"""The interface of a probe. `runner.run_probe` does the validation, resuming, timing and saving."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.models.source import ModelSource
from ..core.records import LazyDataFrame, Result
from ..core.tokenization.encoding_cache import enable_encoding_cache
from .config import MultiModelArguments, ProbeConfig
from .context import EvaluationContext
from .model_handle import ModelHandle


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What a probe computes for one model. The runner adds the model's provenance and the timing."""

    task: str
    probe_name: str | None = None  # the result's `probe`, if it is not `Probe.name`
    settings: Mapping[str, Any]  # all that decides the numbers; the runner adds the model's part
    scores: Mapping[str, Mapping[str, Any]]
    items: LazyDataFrame
    partial: Sequence[str] = ()  # why it does not cover the whole benchmark
    provenance: Mapping[str, Any] = field(default_factory=dict)
    timing: Mapping[str, Any] = field(default_factory=dict)  # entries that override the runner's


class Probe[Config: ProbeConfig, Data](ABC):
    """A way to evaluate models. The runner calls these methods in the order of their definition."""

    name: str  # the `probe` of its results
    config_class: type[ProbeConfig] = ProbeConfig  # the options of its generated command

    def __init__(self, config: Config) -> None:
        self.config = config
        self._tokenizer_cache: dict[str, Any] = {}

    def resolve_models(self, models: MultiModelArguments) -> dict[str, ModelSource]:
        """Return each model's source by the name of its run. No model is loaded."""
        return models.resolve_models(self.config.runs_directory)

    def download_data(self) -> None:  # noqa: B027
        """Fetch any files that `load_data` needs. This does not count in a result's `timing`."""

    @abstractmethod
    def load_data(self) -> Data:
        """Read and validate the data, before any model is loaded."""

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> ModelHandle:
        """Validate one model. All are validated before the first is evaluated.

        The model may be of any kind, and keeps its stored dtype, so `evaluate` must run it through a
        `Predictor` or a `Scorer`. For an fp32 model, override this to call `ModelHandle.prepare` on `source`.
        """
        earlier_tokenizers = list(self._tokenizer_cache.values())
        handle = ModelHandle.prepare(
            source.for_inference(self.config.device),
            name,
            self.config,
            keep_model=is_only_model,
            tokenizer_cache=None if is_only_model else self._tokenizer_cache,
        )
        if handle.tokenizer in earlier_tokenizers:
            enable_encoding_cache(handle.tokenizer)
        return handle

    def filter_data(self, data: Data, handles: Sequence[ModelHandle]) -> Data:
        """Return the part of `data` on which all of the models can be compared."""
        return data

    @abstractmethod
    def evaluate(self, data: Data, context: EvaluationContext) -> Iterator[Evaluation | Result]:
        """Yield the evaluations of `context.handle`. Each is saved before the generator resumes.

        A `Result` is one that the run already has, and is passed on unchanged.
        """

    def write_outputs(self, results: Sequence[Result]) -> None:  # noqa: B027
        """Write any files that combine all results."""

    @abstractmethod
    def print_result(self, result: Result) -> None:
        """Print `result` for a terminal."""
