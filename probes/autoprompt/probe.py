"""AutoPrompt as a probe that `run_probe` runs."""

from collections.abc import Iterator, Sequence

from ...core.errors import InputError
from ...core.models.source import ModelSource
from ...core.records import Result
from ...core.system import prefer_huge_pages
from ..base import Evaluation, Probe
from ..context import EvaluationContext
from ..model_handle import ModelHandle
from .config import AutoPromptConfig
from .data import ClassificationData, load_classification_data
from .display import print_search_result
from .fact_data import FactData, load_fact_data
lazy from .classification import evaluate_classification
lazy from .facts import evaluate_facts
lazy from .frozen_model import FrozenModel


class AutoPromptProbe(Probe[AutoPromptConfig, ClassificationData | FactData]):
    """Yields one result for each model and each distinct seed."""

    name = "autoprompt"

    def __init__(self, config: AutoPromptConfig, seeds: Sequence[int]) -> None:
        if not seeds:
            raise InputError("`seeds` is empty. Pass at least one seed.")
        super().__init__(config)
        prefer_huge_pages()  # before the process group allocates the first tensor
        self.seeds = list(dict.fromkeys(map(int, seeds)))

    def load_data(self) -> ClassificationData | FactData:
        if self.config.task == "facts":
            return load_fact_data(self.config)
        return load_classification_data(self.config)

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> ModelHandle:
        """Accept only a masked model, and load it in fp32 for its gradients."""
        return ModelHandle.prepare(source, name, self.config, keep_model=is_only_model)

    def evaluate(
        self, data: ClassificationData | FactData, context: EvaluationContext
    ) -> Iterator[Evaluation]:
        model = FrozenModel(context.handle, self.config.precision)
        context.restart_timer()  # loading and the self-check do not count in a result's `timing`
        for seed in self.seeds:
            if isinstance(data, FactData):
                yield evaluate_facts(model, data, self.config, seed, context)
            else:
                yield evaluate_classification(model, data, self.config, seed, context)

    def print_result(self, result: Result) -> None:
        print_search_result(result)
