"""Selects label words: fits a classifier to hidden states, and applies it to the output embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.data.samplers import RandomStream, create_rng
from .frozen_model import FrozenModel, LabeledExamples
from .objectives import ClassificationObjective
from .selection import sample_stratified

WORDS_PER_CLASS = 3
SAMPLE_SIZE = 1000
L2_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)  # for states scaled to a mean variance of 1
MAX_CLASS_BIAS = 3.0  # nats between two classes' mean logits; a few triggers cannot correct much more


def find_label_words(
    model: FrozenModel, triggers: Sequence[int], train: LabeledExamples, seed: int
) -> list[list[int]]:
    """Return the token ids of each class.

    The classifier ignores word frequency, so it may give one class `no` and another a rare subword. Each of
    `L2_PENALTIES` therefore proposes a set of words. Among the sets whose bias is within `MAX_CLASS_BIAS`,
    the result is the most accurate after that bias is subtracted. If there is none, it is the least biased.
    """
    rng = create_rng(seed, RandomStream.LABEL_WORDS)
    sample = train.select(sample_stratified(train.labels, SAMPLE_SIZE, rng))
    prompts = [encoded.build_prompt(triggers) for encoded in sample.inputs]
    states, embeddings, output_bias = (tensor.cpu() for tensor in model.compute_hidden_states(prompts))
    labels = torch.from_numpy(sample.labels)
    class_count = int(train.labels.max()) + 1

    def score_words(word_ids: list[list[int]]) -> tuple[float, float]:
        flat_ids = np.ravel(word_ids)
        logits = F.linear(states, embeddings[flat_ids], output_bias[flat_ids])
        class_logits = ClassificationObjective(word_ids).compute_class_logits(logits)
        means = class_logits.mean(0)
        class_bias = float(means.max() - means.min())
        accuracy = ((class_logits - means).argmax(1) == labels).float().mean()
        return -max(class_bias, MAX_CLASS_BIAS), float(accuracy)

    proposals = []
    for penalty in L2_PENALTIES:
        weights = fit_logistic(states, labels, class_count, penalty)
        proposals.append(_select_top_words(embeddings @ weights.T.float(), model.is_regular_token))
    return max(proposals, key=score_words)


@torch.enable_grad()
def fit_logistic(states: Tensor, labels: Tensor, class_count: int, penalty: float) -> Tensor:
    """Return the weights [classes, width] of a logistic regression with an L2 `penalty`.

    The problem is convex, so the result depends on no seed or learning rate.
    """
    centered = states.double() - states.double().mean(0)
    scale = centered.square().mean().sqrt().clamp(min=1e-12)
    weights = torch.zeros(class_count, states.shape[1], dtype=torch.float64, requires_grad=True)
    bias = torch.zeros(class_count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = F.linear(centered / scale, weights, bias)
        loss = F.cross_entropy(logits, labels) + penalty * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach() / scale


def _select_top_words(logits: Tensor, is_regular_token: np.ndarray) -> list[list[int]]:
    """Return each class's top tokens by the classifier's `logits` [tokens, classes]. No token is reused."""
    log_probabilities = logits.double().log_softmax(1).numpy()[: len(is_regular_token)]
    is_available = is_regular_token[: len(log_probabilities)].copy()
    word_ids = []
    for class_scores in log_probabilities.T:
        ranking = np.argsort(np.where(is_available, -class_scores, np.inf), kind="stable")
        word_ids.append(ranking[:WORDS_PER_CLASS].tolist())
        is_available[word_ids[-1]] = False
    return word_ids
