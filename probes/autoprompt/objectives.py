"""The losses and scores of a prompt, computed from the logits at its prediction slot."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The columns of `SearchObjective.compute_scores`.
METRIC_COLUMN = 0  # the score of the original AutoPrompt
SMOOTH_COLUMN = 1  # a continuous score, which separates prompts on fewer examples


class SearchObjective(ABC):
    token_ids: list[int] | None  # the tokens whose logits `compute_scores` takes; None for all
    metric: str  # the name of the mean of `METRIC_COLUMN`

    @abstractmethod
    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each label's negative log-likelihood [rows], from `logits` [rows, vocabulary]."""

    @abstractmethod
    def compute_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return scores [rows, 2], from the `logits` of `token_ids`. Higher is better."""


class ClassificationObjective(SearchObjective):
    """A label is a class index, and a class's probability is the sum over its label words."""

    metric = "accuracy"

    def __init__(self, word_ids: Sequence[Sequence[int]]) -> None:
        self.token_ids = [token_id for class_ids in word_ids for token_id in class_ids]
        self._word_counts = [len(class_ids) for class_ids in word_ids]

    def compute_class_logits(self, logits: Tensor) -> Tensor:
        """Return logits [rows, classes], from the `logits` of `token_ids`."""
        return torch.stack([group.logsumexp(1) for group in logits.split(self._word_counts, 1)], 1)

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = self.compute_class_logits(logits.log_softmax(1)[:, self.token_ids])
        return -log_probabilities.gather(1, labels[:, None])[:, 0]

    def compute_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        class_logits = self.compute_class_logits(logits)
        brier_scores = (class_logits.softmax(1) - F.one_hot(labels, len(self._word_counts))).square().sum(1)
        return torch.stack([(class_logits.argmax(1) == labels).float(), -brier_scores], 1)


class AnswerTokenObjective(SearchObjective):
    """A label is the token id of the answer."""

    token_ids = None
    metric = "log-probability"

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def compute_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -self.compute_losses(logits, labels)[:, None].expand(-1, 2)
