"""Times a baseline on one relation's first template, at its fastest dtype and batch size, and prints JSON.

Imports, loading the model, a warm-up and the trials are not timed.
"""

import json
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from transformers import AutoConfig
lazy import datasets
lazy from lm_eval import evaluate, tasks
lazy from lm_eval.api.task import ConfigurableTask
lazy from lm_eval.models.huggingface import HFLM
lazy from lm_pub_quiz import Evaluator
lazy from yaml import safe_load

from factlab.core.models.kinds import get_model_kind
from factlab.core.models.precision import resolve_precision

BATCH_SIZES = (16, 32, 64, 128)


class Baseline(ABC):
    """Scores each option in `template`, for the subjects of facts."""

    def __init__(self, template: str, options: list[str]) -> None:
        self.template = template
        self.options = options

    @abstractmethod
    def load_model(self, name: str, device: str, dtype: torch.dtype) -> None: ...

    @abstractmethod
    def score_facts(self, facts: list[dict[str, Any]], batch_size: int) -> np.ndarray:
        """Return [facts, options]."""

    @abstractmethod
    def count_trial_facts(self) -> int:
        """Return how many facts fill the largest batch."""

    def time_facts(self, facts: list[dict[str, Any]], batch_size: int) -> tuple[float, np.ndarray]:
        start_time = time.perf_counter()
        scores = self.score_facts(facts, batch_size)
        return time.perf_counter() - start_time, scores


class BearLibraryBaseline(Baseline):
    """lm-pub-quiz, the library of BEAR's authors."""

    def load_model(self, name: str, device: str, dtype: torch.dtype) -> None:
        model_type = "CLM" if get_model_kind(AutoConfig.from_pretrained(name)) == "causal" else "MLM"
        self._evaluator = Evaluator.from_model(name, model_type=model_type, device=device)
        self._evaluator.model.to(dtype)

    def score_facts(self, facts: list[dict[str, Any]], batch_size: int) -> np.ndarray:
        options = {"template": self.template, "answers": self.options, "batch_size": batch_size}
        score_fact = self._evaluator.evaluate_instance
        return np.array([score_fact(**options, subject=fact["sub_label"], reduction="sum") for fact in facts])

    def count_trial_facts(self) -> int:
        return max(1, 10 // len(self.options))  # a batch never spans facts


class HarnessBaseline(Baseline):
    """lm-evaluation-harness's `bear` task, with the local facts instead of its Hub dataset."""

    def load_model(self, name: str, device: str, dtype: torch.dtype) -> None:
        self._model = HFLM(name, device=device, dtype=dtype)

    def score_facts(self, facts: list[dict[str, Any]], batch_size: int) -> np.ndarray:
        documents = [
            {"text_options": self._build_statements(fact["sub_label"]), "correct": fact["answer_idx"]}
            for fact in facts
        ]
        config = safe_load((Path(tasks.__file__).parent / "bear" / "bear.yaml").read_bytes())
        config["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(documents)}
        self._model.batch_size_per_gpu = batch_size
        task = ConfigurableTask(config=config | {"num_fewshot": 0})
        samples = evaluate(self._model, {"tasks": {"bear": task}}, bootstrap_iters=0)["samples"]["bear"]
        return np.array([[score for score, _ in sample["filtered_resps"]] for sample in samples])

    def count_trial_facts(self) -> int:
        return max(1, max(BATCH_SIZES) // len(self.options))

    def _build_statements(self, subject: str) -> list[str]:
        texts = [self.template.replace("[Y]", option).replace("[X]", subject) for option in self.options]
        return [text[:1].upper() + text[1:] for text in texts]


BASELINES = {"lm-pub-quiz": BearLibraryBaseline, "lm-eval": HarnessBaseline}


def main(program: str, model: str, data: Path, relation: str, device: str) -> None:
    metadata = json.loads((data / "metadata_relations.json").read_bytes())[relation]
    facts = list(map(json.loads, (data / f"{relation}.jsonl").read_bytes().splitlines()))
    baseline = BASELINES[program](metadata["templates"][0], metadata["answer_space_labels"])
    has_bf16 = resolve_precision("auto", torch.device(device)) == "bf16"
    trial_seconds = {}
    for dtype in [torch.bfloat16, torch.float32] if has_bf16 else [torch.float32]:
        baseline.load_model(model, device, dtype)
        baseline.score_facts(facts[:1], BATCH_SIZES[0])
        for batch_size in BATCH_SIZES:
            trial_seconds[dtype, batch_size], _ = baseline.time_facts(
                facts[: baseline.count_trial_facts()], batch_size
            )
    best_dtype, best_batch_size = min(trial_seconds, key=trial_seconds.__getitem__)
    if best_dtype != dtype:
        baseline.load_model(model, device, best_dtype)
        baseline.score_facts(facts[:1], best_batch_size)
    seconds, scores = baseline.time_facts(facts, best_batch_size)
    result = {
        "seconds": seconds,
        "settings": f"{str(best_dtype).removeprefix('torch.')}, batch size {best_batch_size}",
        "predictions": [baseline.options[column] for column in scores.argmax(1)],
        "scores": [float(row[fact["answer_idx"]]) for row, fact in zip(scores, facts, strict=True)],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    typer.run(main)
