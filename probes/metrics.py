"""factlab's metrics as `evaluate.Metric`s. Nothing is downloaded, and every score is a fraction."""

from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value

from ..core.errors import InputError
from ..core.metrics import METRIC_LABELS, compute_rank_metric
from .finetune.tasks.glue_metrics import compute_metrics
from .finetune.tasks.glue_specs import GLUE, MAX_SIMILARITY
from .finetune.tasks.registry import GLUE_NAMES, SQUAD_NAMES, parse_task_name
from .finetune.tasks.squad_metrics import SQUAD_METRICS, aggregate_item_scores, compute_item_scores

_SQUAD_PREDICTION_FIELDS = ("id", "prediction_text")


def _build_info(description: str, reference_type: Any, *prediction_types: Any) -> Any:
    features = [
        Features({"predictions": prediction_type, "references": reference_type})
        for prediction_type in prediction_types
    ]
    return evaluate.MetricInfo(description=description, citation="", features=features)


class Glue(evaluate.Metric):
    """The metrics of one GLUE task. Other keywords go to `evaluate.Metric`."""

    def __init__(self, task: str, **metric_arguments: Any) -> None:
        self._spec = GLUE[parse_task_name(task, GLUE_NAMES)]
        super().__init__(config_name=self._spec.display_name, **metric_arguments)

    def _info(self) -> Any:
        number = Value("float64")
        return _build_info("Class indices as on the Hub, or similarities.", number, number, List(number))

    def _compute(self, predictions: list[Any], references: list[float]) -> dict[str, float]:
        spec = self._spec
        predicted_labels = np.array(predictions, float).ravel()
        labels = np.array(references, float)
        if spec.classes:
            class_indices = range(len(spec.classes))
            is_valid_label = np.isin(labels, class_indices)
            is_valid_prediction = np.isin(predicted_labels, class_indices)
            expected = f"a class index from 0 to {class_indices[-1]}; take the argmax of logits"
        else:
            is_valid_label = (labels >= 0) & (labels <= MAX_SIMILARITY)
            is_valid_prediction = np.isfinite(predicted_labels)
            expected = "one finite number"
        if not (len(labels) and is_valid_label.all()):
            raise InputError(f"The references are not {spec.display_name}'s labels. A test split has none.")
        if len(predicted_labels) != len(labels) or not is_valid_prediction.all():
            raise InputError(f"Each prediction must be {expected}.")
        return compute_metrics(spec.metrics, predicted_labels, labels)


class Squad(evaluate.Metric):
    """Exact match and F1 for SQuAD `v1` or `v2`. Other keywords go to `evaluate.Metric`."""

    def __init__(self, version: str, **metric_arguments: Any) -> None:
        self._version = parse_task_name(version, SQUAD_NAMES)
        super().__init__(config_name=self._version, **metric_arguments)

    def _info(self) -> Any:
        answers = {"text": List(Value("string")), "answer_start": List(Value("int32"))}
        return _build_info(
            "Answers by id. An empty prediction_text means no answer.",
            {"id": Value("string"), "answers": answers},
            dict.fromkeys(_SQUAD_PREDICTION_FIELDS, Value("string")),
        )

    def add_batch(self, *, predictions: Any, references: Any) -> None:
        """Add predictions, ignoring fields other than `id` and `prediction_text`."""
        predictions = [{name: row[name] for name in _SQUAD_PREDICTION_FIELDS} for row in predictions]
        super().add_batch(predictions=predictions, references=references)

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        texts_by_id = {prediction["id"]: prediction["prediction_text"] for prediction in predictions}
        ids = [reference["id"] for reference in references]
        gold_answers = [reference["answers"]["text"] for reference in references]
        if not ids or sorted(texts_by_id) != sorted(ids):
            raise InputError("Each reference needs one prediction with its id.")
        if self._version == "v1" and not all(gold_answers):
            raise InputError('A reference has no answer. Use Squad("v2") for such data.')
        item_scores = compute_item_scores([texts_by_id[id_] for id_ in ids], gold_answers, self._version)
        entry: dict[str, Any] = {**aggregate_item_scores(item_scores, gold_answers, self._version)}
        scores = {metric: entry[metric] for metric in SQUAD_METRICS}
        for subset in ("has_answer", "no_answer"):
            if subset in entry and entry[subset]["n"]:
                scores |= {f"{subset}_{metric}": entry[subset][metric] for metric in SQUAD_METRICS}
        return scores


class LamaRanks(evaluate.Metric):
    """MRR, P@1 and P@10 from candidates' scores. A candidate that ties with the answer ranks above it."""

    def _info(self) -> Any:
        return _build_info(
            "A row of candidates' scores for each fact, and its answer's column.",
            Value("int64"),
            List(Value("float64")),
        )

    def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, float]:
        ranks = []
        for scores, answer_index in zip(map(np.array, predictions), references, strict=True):
            if not 0 <= answer_index < len(scores) or np.isnan(scores).any():
                raise InputError("Each reference must be a column of its row, and no score may be NaN.")
            ranks.append(np.count_nonzero(scores >= scores[answer_index]))
        return {
            metric: float(compute_rank_metric(np.array(ranks, float), metric).mean())
            for metric in METRIC_LABELS
        }
