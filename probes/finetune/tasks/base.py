"""The interface of a fine-tuning task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ....core.records import LazyDataFrame
from ....core.result_schemas import FinetuneScoreEntry
from ..config import FinetuneConfig, FinetuneRecipe
from ..splits import TaskSplits


@dataclass(frozen=True)
class EvaluationSet[Example: tuple]:
    """The examples of one result: the task's dev splits, or a `--transfer` file."""

    splits: TaskSplits[Example]
    transfer_name: str | None = None
    transfer_argument: str | None = None  # NAME=PATH, as `--transfer` takes it


class TaskScores(NamedTuple):
    entries: dict[str, FinetuneScoreEntry]  # by score key
    items: LazyDataFrame


class FinetuneTask[Example: tuple, Predictions](ABC):
    """A task's examples, labels and metrics. A `TaskFormat` connects them to a model.

    Construction reads and validates all of the data, and does not import torch.
    """

    probe_name: ClassVar[str]
    default_recipe: ClassVar[FinetuneRecipe]

    def __init__(
        self,
        name: str,
        config: FinetuneConfig,
        output_names: tuple[str, ...],
        splits: TaskSplits[Example],
        transfer_sets: Sequence[EvaluationSet[Example]],
    ) -> None:
        self.name = name
        self.config = config
        self.recipe = config.resolve_recipe(self.default_recipe)
        self.output_names = output_names  # of a head's logits
        self.splits = splits
        self.evaluation_sets = [EvaluationSet(splits), *transfer_sets]

    @abstractmethod
    def get_settings(self, splits: TaskSplits[Example], max_length: int) -> dict[str, Any]:
        """Return the settings that only this kind of task has, for inputs of up to `max_length` tokens."""

    @abstractmethod
    def compute_scores(
        self, splits: TaskSplits[Example], predictions: Mapping[str, Predictions]
    ) -> TaskScores:
        """Score the predictions for each split of `splits.dev`."""
