"""A GLUE task: classification or regression on one text or a pair."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
lazy import pandas as pd

from ....core.errors import InputError
from ....core.result_schemas import FinetuneScoreEntry
from ..config import GLUE_RECIPE, FinetuneConfig, GlueName
from ..splits import TaskSplits
from .base import EvaluationSet, FinetuneTask, TaskScores
from .glue_data import GlueExample, load_by_language, load_glue
from .glue_metrics import compute_metrics, compute_metrics_with_intervals
from .glue_specs import GLUE, GlueTaskSpec


class GluePredictions(NamedTuple):
    logits: np.ndarray  # [examples, `output_names`]; for a regression, the predicted value
    is_truncated: np.ndarray  # [examples]


class GlueTask(FinetuneTask[GlueExample, GluePredictions]):
    probe_name = "glue"
    default_recipe = GLUE_RECIPE

    def __init__(self, name: GlueName, config: FinetuneConfig) -> None:
        if config.stride is not None or config.threshold is not None:
            raise InputError("--stride and --threshold are for probe squad.")
        self.spec = GLUE[name]
        self.label_indices = _parse_labels_option(config.labels, self.spec)
        splits = load_glue(name, config)
        transfer_sets = {}
        for file_name, path in config.parse_transfer_paths().items():
            for language, examples in load_by_language(name, path, config).items():
                set_name = "-".join(filter(None, [file_name, language]))
                set_splits = splits.with_dev(name, examples, config.limit)
                transfer_sets[set_name] = EvaluationSet(set_splits, set_name, f"{file_name}={path}")
        output_names = self.spec.classes or ("similarity",)
        super().__init__(name, config, output_names, splits, list(transfer_sets.values()))

    def get_settings(self, splits: TaskSplits[GlueExample], max_length: int) -> dict[str, Any]:
        return {"labels": self.label_indices}

    def get_labels(self, examples: Sequence[GlueExample]) -> np.ndarray:
        return np.array([example.label for example in examples], np.int64 if self.spec.classes else float)

    def compute_scores(
        self, splits: TaskSplits[GlueExample], predictions: Mapping[str, GluePredictions]
    ) -> TaskScores:
        classes, metrics = self.spec.classes, self.spec.metrics
        entries, frames = {}, []
        for key, examples in splits.dev.items():
            logits, is_truncated = predictions[key]
            labels = self.get_labels(examples)
            predicted_labels = logits.argmax(1) if classes else logits[:, 0].astype(float)
            majority_label = np.bincount(labels).argmax() if classes else 0
            entry = {
                "n": len(examples),
                **compute_metrics_with_intervals(metrics, predicted_labels, labels),
                "majority": compute_metrics(metrics, np.full(len(examples), majority_label), labels),
                "constant": bool(np.ptp(predicted_labels) == 0),
                "cut": int(is_truncated.sum()),
            }
            entries[key] = cast(FinetuneScoreEntry, entry)
            columns = {
                "split": key,
                "row": splits.row_indices[key],
                "texts": [list(example.texts) for example in examples],
                "label": np.take(classes, labels) if classes else labels,
                "prediction": np.take(classes, predicted_labels) if classes else predicted_labels,
                "logits": list(logits),
                "cut": is_truncated,
            }
            frames.append(pd.DataFrame(columns))
        return TaskScores(entries, pd.concat(frames, ignore_index=True))


def _parse_labels_option(labels: str | Sequence[str] | None, spec: GlueTaskSpec) -> list[int] | None:
    """Return each class's index among the model's outputs according to `--labels`, if that is given."""
    if labels is None:
        return None
    if not spec.classes:
        raise InputError("stsb has no classes. Omit --labels.")
    indices = spec.match_classes(re.split(" *, *", labels) if isinstance(labels, str) else labels)
    if indices is None:
        raise InputError(f"--labels takes {', '.join(spec.classes)}, in the order of the model's outputs.")
    return indices
