"""Computes ranks from logits. A tie always counts against the correct answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
lazy from torch import Tensor

from ...core.tokenization.cloze import Prompt
lazy from ...core.backends.predictor import Predictor
lazy from ...core.nn.packing import to_device

SAVED_PREDICTION_COUNT = 10


@dataclass(frozen=True)
class AnswerRanks:
    """The rank of the best correct answer, with one row for each prompt. Ranks count from 1."""

    vocabulary_rank: np.ndarray  # among all columns
    rank: np.ndarray  # among the ranked columns
    filtered_rank: np.ndarray  # the same without the other true answers
    probability: np.ndarray  # under the softmax over all columns
    top_columns: np.ndarray  # [prompts, SAVED_PREDICTION_COUNT]
    top_probabilities: np.ndarray
    is_finite: np.ndarray


def rank_answers(
    predictor: Predictor,
    prompts: Sequence[Prompt],
    answers: Sequence[Sequence[int]],
    true_answers: Sequence[Sequence[int]],
    is_ranked: np.ndarray | None,
    logit_bias: np.ndarray | None,
    on_batch: Callable[[np.ndarray], None],
) -> AnswerRanks:
    """Run `predictor` on `prompts`, and rank their answers as `rank_rows` does.

    `on_batch` receives the indices of each finished batch's prompts.
    """
    device = predictor.device
    ranked_mask = None if is_ranked is None else to_device(is_ranked, device)
    bias = None if logit_bias is None else to_device(logit_bias, device)
    outputs: list[Tensor] = []
    for indices, logits in predictor.compute_logits(prompts):
        if bias is not None:
            logits += bias
        batch_answers = [answers[index] for index in indices]
        batch_true_answers = [true_answers[index] for index in indices]
        batch_outputs = rank_rows(logits, batch_answers, batch_true_answers, ranked_mask)
        # Allocated once: small tensors kept from each batch would pin the large freed ones between them.
        outputs = outputs or [values.new_empty((len(prompts), *values.shape[1:])) for values in batch_outputs]
        rows = to_device(indices, device)
        for output, values in zip(outputs, batch_outputs, strict=True):
            output.index_copy_(0, rows, values)
        on_batch(indices)
    return AnswerRanks(*(output.cpu().numpy() for output in outputs))  # the only device synchronization


def rank_rows(
    logits: Tensor,  # [prompts, columns]
    answers: Sequence[Sequence[int]],
    true_answers: Sequence[Sequence[int]],
    is_ranked: Tensor | None = None,  # [columns]
) -> tuple[Tensor, ...]:
    """Return the fields of `AnswerRanks` as tensors.

    `answers` and `true_answers` hold distinct columns for each prompt, and `answers` at least one.
    """
    # Padding with an answer's column changes nothing: it is never ahead of itself.
    pad_values = [columns[0] for columns in answers]
    answer_columns = to_device(_pad_rows(answers, pad_values), logits.device)
    true_columns = to_device(_pad_rows(true_answers, pad_values), logits.device)
    log_normalizer = logits.logsumexp(1, keepdim=True)  # NaN if any logit is NaN
    top = logits.topk(min(SAVED_PREDICTION_COUNT, logits.shape[1]))
    best_logit = logits.gather(1, answer_columns).amax(1, keepdim=True)
    is_ahead = (logits >= best_logit).scatter_(1, answer_columns, False)
    vocabulary_rank = rank = 1 + is_ahead.count_nonzero(1)
    if is_ranked is not None:
        rank = 1 + is_ahead.logical_and_(is_ranked).count_nonzero(1)
    return (
        vocabulary_rank,
        rank,
        rank - is_ahead.gather(1, true_columns).count_nonzero(1),
        (best_logit - log_normalizer).exp()[:, 0],
        top.indices,
        (top.values - log_normalizer).exp(),
        log_normalizer[:, 0].isfinite(),
    )


def compute_ranks(logits: Tensor, answers: Sequence[Sequence[int]]) -> AnswerRanks:
    return AnswerRanks(*(values.cpu().numpy() for values in rank_rows(logits, answers, answers)))


def compute_majority_ranks(answers: Sequence[Sequence[str]], top_k: int | None = None) -> list[int | None]:
    """Return the ranks of a baseline that always predicts the `top_k` most frequent answers, in order."""
    counts = Counter(answer for example_answers in answers for answer in example_answers)
    predictions = sorted(counts, key=lambda answer: (-counts[answer], answer))[:top_k]
    ranks = {answer: rank for rank, answer in enumerate(predictions, start=1)}
    return [
        min((ranks[answer] for answer in example_answers if answer in ranks), default=None)
        for example_answers in answers
    ]


def _pad_rows(rows: Sequence[Sequence[int]], pad_values: Sequence[int]) -> np.ndarray:
    matrix = np.array(pad_values, np.int64)[:, None].repeat(max(1, *map(len, rows)), axis=1)
    for padded_row, row in zip(matrix, rows, strict=True):
        padded_row[: len(row)] = row
    return matrix
