"""Evaluates one model on some of a variant's examples, under their prompts and their contrasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from ....core.backends.predictor import Predictor, check_finite
from ....core.metrics import METRIC_LABELS, compute_rank_metric
from ....core.nn.packing import to_device
from ....core.tokenization.cloze import MASK, Cloze, Prompt
from ....core.tokenization.prompt_encoders import PromptEncoder
from ...facts.ranks import compute_ranks
from ..candidates import Candidates
from ..examples import LamaExample
from ..official import get_dataset_name

_NO_DIFFERENCE_REASON = "the model sees no difference"


@dataclass(frozen=True)
class VariantEvaluator:
    variant: str
    predictor: Predictor
    encoder: PromptEncoder
    max_tokens: int
    candidates: Candidates

    def evaluate_examples(
        self, key: str, examples: Sequence[LamaExample], on_progress: Callable[[float], None]
    ) -> pd.DataFrame:
        """Return the items of `examples`, which are of the relation `key`."""
        prompts = self._encode_clozes([example.cloze for example in examples])
        logits = self._compute_logits(prompts)
        logits_by_prefix = {"": logits}  # the prefix is that of the items' columns
        items: dict[str, Any] = {
            "dataset": get_dataset_name(key),
            "relation": key,
            "row": [example.row for example in examples],
            "template": 0,
            "subject": [example.fact.subject for example in examples],
            "answers": [list(example.answers) for example in examples],
            "prompt": [MASK.join(example.cloze) for example in examples],
            "skipped": pd.array([None] * len(examples), "string"),
        }
        if self.variant != "uhn":
            contrasts = self._encode_clozes([example.contrast for example in examples])
            logits_by_prefix["contrast_"] = contrast_logits = self._compute_logits(contrasts)
            items["contrast_prompt"] = [MASK.join(example.contrast) for example in examples]
            # A causal model does not see a negation or a subject that comes after the mask.
            items["skipped"][np.array(list(map(eq, prompts, contrasts, strict=True)))] = _NO_DIFFERENCE_REASON
            items["same_top"] = (logits.argmax(1) == contrast_logits.argmax(1)).double().numpy()
            if self.variant == "negated":
                items["spearman"] = _compute_spearman(logits, contrast_logits)
            if self.variant == "bias":
                logits_by_prefix["debiased_"] = logits - contrast_logits
        answer_columns = [self.candidates.columns[example.fact.object] for example in examples]
        for prefix, prefix_logits in logits_by_prefix.items():
            columns = self._compute_rank_columns(prefix_logits, answer_columns)
            items |= {prefix + name: values for name, values in columns.items()}
        on_progress(len(examples))
        return pd.DataFrame(items)

    def _encode_clozes(self, clozes: Sequence[Cloze]) -> list[Prompt]:
        return [
            self.encoder.truncate_context(prompt, self.max_tokens) for prompt in self.encoder.encode(clozes)
        ]

    def _compute_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return logits of shape [prompts, candidates] on the CPU."""
        indices, batches = zip(*self.predictor.compute_logits(prompts), strict=True)
        order = to_device(np.concatenate(indices).argsort(), self.predictor.device)
        return check_finite(torch.cat(batches)[order].cpu())

    def _compute_rank_columns(self, logits: Tensor, answer_columns: list[list[int]]) -> dict[str, Any]:
        ranks, texts = compute_ranks(logits, answer_columns), self.candidates.texts
        return {
            "rank": ranks.rank,
            "predictions": [[texts[column] for column in row] for row in ranks.top_columns.tolist()],
            **{metric: compute_rank_metric(ranks.rank, metric) for metric in METRIC_LABELS},
        }


def _compute_spearman(first: Tensor, second: Tensor) -> np.ndarray:
    """Return the rank correlation of each pair of rows. It is 0 if all of a row's values tie."""
    mean_rank = (first.shape[1] + 1) / 2
    left, right = (rankdata(logits.numpy(), axis=1) - mean_rank for logits in (first, second))
    return (left * right).sum(1) / np.sqrt((left**2).sum(1) * (right**2).sum(1)).clip(min=1e-9)
