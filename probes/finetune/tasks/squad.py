"""SQuAD: extractive question answering. Version 2 has unanswerable questions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from pandas import DataFrame

from ....core.errors import InputError
from ....core.result_schemas import FinetuneScoreEntry
from ..config import SQUAD_RECIPE, FinetuneConfig, SquadName
from ..splits import TaskSplits
from .base import EvaluationSet, FinetuneTask, TaskScores
from .squad_data import SquadExample, load_squad, read_squad_examples
from .squad_metrics import (
    SQUAD_METRICS,
    aggregate_item_scores,
    compute_item_scores,
    find_best_thresholds,
    is_chinese_or_japanese,
)

_MAX_DEFAULT_STRIDE = 128


class SpanPredictions(NamedTuple):
    """Each question's best span, before the no-answer threshold is applied."""

    spans: list[str]
    null_margins: np.ndarray  # the no-answer score minus the span's
    window_counts: np.ndarray
    is_truncated: np.ndarray
    stride: int


class GeneratedAnswers(NamedTuple):
    answers: list[str]  # empty for no answer
    is_truncated: np.ndarray


type SquadPredictions = SpanPredictions | GeneratedAnswers


class SquadTask(FinetuneTask[SquadExample, SquadPredictions]):
    probe_name = "squad"
    default_recipe = SQUAD_RECIPE

    def __init__(self, version: SquadName, config: FinetuneConfig) -> None:
        if config.labels is not None:
            raise InputError("--labels is for probe glue.")
        if config.zero_shot:
            raise InputError("--zero-shot is for probe glue.")
        if version == "v1" and config.threshold is not None:
            raise InputError("--threshold is for v2, since v1 always has an answer.")
        self._version: SquadName = version
        self._threshold = float(config.threshold or 0) if version == "v2" else None
        splits = load_squad(version, config)
        transfer_sets = []
        for name, path in config.parse_transfer_paths().items():
            set_splits = splits.with_dev(version, read_squad_examples(path, version), config.limit)
            transfer_sets.append(EvaluationSet(set_splits, name, f"{name}={path}"))
        super().__init__(version, config, ("start", "end"), splits, transfer_sets)

    def get_stride(self, max_length: int) -> int:
        """Return the overlap in tokens of adjacent windows of `max_length` tokens."""
        return _get_default_stride(max_length) if self.config.stride is None else self.config.stride

    def get_settings(self, splits: TaskSplits[SquadExample], max_length: int) -> dict[str, Any]:
        is_default_stride = self.get_stride(max_length) == _get_default_stride(max_length)
        settings = {"stride": None if is_default_stride else self.config.stride, "threshold": self._threshold}
        if any(_detect_character_scoring(splits.dev[self.name])):
            settings["by_character"] = True
        return settings

    def compute_scores(
        self, splits: TaskSplits[SquadExample], predictions: Mapping[str, SquadPredictions]
    ) -> TaskScores:
        split_predictions = predictions[self.name]
        if isinstance(split_predictions, SpanPredictions):
            return self._score_spans(splits, split_predictions)
        entry, items = self.score_answers(splits, split_predictions.answers)
        entry["cut"] = int(split_predictions.is_truncated.sum())
        return TaskScores({self.name: entry}, items.assign(cut=split_predictions.is_truncated))

    def rescore(self, splits: TaskSplits[SquadExample], items: DataFrame, max_length: int) -> TaskScores:
        """Apply this task's no-answer threshold to the `items` of a result that had another."""
        predictions = SpanPredictions(
            spans=items["span"].tolist(),
            null_margins=items["no_answer_lead"].to_numpy(),
            window_counts=items["windows"].to_numpy(),
            is_truncated=items["cut"].to_numpy(),
            stride=self.get_stride(max_length),
        )
        return self._score_spans(splits, predictions)

    def score_answers(
        self, splits: TaskSplits[SquadExample], answers: Sequence[str | None]
    ) -> tuple[FinetuneScoreEntry, DataFrame]:
        """Return the score entry and the items, for one answer per dev example. None scores 0."""
        examples = splits.dev[self.name]
        references = [list(example.answers) for example in examples]
        by_character = _detect_character_scoring(examples)
        item_scores = compute_item_scores(answers, references, self._version, by_character)
        columns = {
            "id": [example.id for example in examples],
            "question": [example.question for example in examples],
            "answers": references,
            "prediction": answers,
            **dict(zip(SQUAD_METRICS, item_scores.T, strict=True)),
        }
        return aggregate_item_scores(item_scores, references, self._version), pd.DataFrame(columns)

    def _score_spans(self, splits: TaskSplits[SquadExample], predictions: SpanPredictions) -> TaskScores:
        spans, null_margins = predictions.spans, predictions.null_margins
        threshold = np.inf if self._threshold is None else self._threshold
        answers = [
            "" if margin > threshold else span for span, margin in zip(spans, null_margins, strict=True)
        ]
        entry, items = self.score_answers(splits, answers)
        entry["cut"] = int(predictions.is_truncated.sum())
        entry["windows"] = int(predictions.window_counts.sum())
        entry["stride"] = predictions.stride
        if self._version == "v2":
            by_character = _detect_character_scoring(splits.dev[self.name])
            entry["best_threshold_on_dev"] = find_best_thresholds(
                spans, null_margins, items["answers"].tolist(), by_character
            )
        items = items.assign(
            span=spans,
            no_answer_lead=null_margins,
            windows=predictions.window_counts,
            cut=predictions.is_truncated,
        )
        return TaskScores({self.name: entry}, items)


def _get_default_stride(max_length: int) -> int:
    return min(_MAX_DEFAULT_STRIDE, max_length // 3)


def _detect_character_scoring(examples: Sequence[SquadExample]) -> list[bool]:
    """Return, for each example, whether its answers are compared by character."""
    contexts = {example.context for example in examples}
    by_context = {context: is_chinese_or_japanese(context) for context in contexts}
    return [by_context[example.context] for example in examples]
