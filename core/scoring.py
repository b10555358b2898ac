"""Scores for answers of any length, from a masked, causal or text-to-text model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from .backends.base import OPTIMIZED_PATH
from .backends.predictor import Predictor, check_finite
from .errors import ModelError
from .models.context_length import get_max_tokens
from .models.kinds import MaskedScoring, get_model_kind, is_discriminator
from .models.precision import Precision
from .models.wrappers import unwrap_model
from .nn.module_views import build_streaming_view
from .nn.packing import to_device
from .rescoring import rescore_near_ties
from .statements import Statement, capitalize_first_letter, capitalize_statement
from .tokenization.cloze import Cloze, ClozeEncoder, Prompt, count_shared_tokens, insert_placeholders
from .tokenization.contexts import encode_statements, get_context
from .tokenization.encoding import encode_texts, get_special_token_ids
from .tokenization.prompt_encoders import CausalEncoder, SpanEncoder, fill_clozes
from .tokenization.words import encode_word, get_boundary

type TokenRequest = tuple[Prompt, int]  # a prompt and the token whose log-probability is requested

STATEMENTS_PER_CHUNK = 4096


class Scorer(ABC):
    """Scores candidate answers to clozes. `make_scorer` selects the subclass for a model.

    Attributes:
        name: The scoring method, as results record it.
        max_tokens: The maximum length of a statement.
        encode_option: Returns an answer's token ids, as `encode_word` does, and caches them.
    """

    name: str
    _adds_special_tokens = True

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: Precision) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.max_tokens = get_max_tokens(model, tokenizer)
        self.predictor = Predictor(model, tokenizer, device=device, precision=precision, for_scoring=True)
        self.encode_option = cache(partial(encode_word, tokenizer))

    def has_unknown_tokens(self, answer: str) -> bool:
        return self._tokenizer.unk_token_id in self.encode_option(answer)

    def scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], *, capitalize: bool = False
    ) -> np.ndarray:
        """Return [clozes, answers]; higher is more likely, and NaN marks a statement that is too long.

        Each cloze is the text before and after one answer. Answers with the same tokens get exactly the same
        score. `capitalize` makes the first letter of each statement uppercase. The context of a
        `ContextCloze` conditions the statement, and is not scored.
        """
        clozes = insert_placeholders(self._tokenizer, clozes, add_special_tokens=self._adds_special_tokens)
        rows = [row for row, cloze in enumerate(clozes) if not self._is_too_long(cloze)]
        scores = np.full((len(clozes), len(answers)), np.nan)
        if rows:
            scores[rows] = self._compute_scores([clozes[row] for row in rows], answers, capitalize)
        return scores

    def _is_too_long(self, cloze: Cloze) -> bool:
        """Return whether `cloze` exceeds `max_tokens` by itself, to avoid tokenizing it per answer."""
        text = "".join(cloze)
        if len(text) <= self.max_tokens:
            return False
        (ids,) = encode_texts(self._tokenizer, [text], add_special_tokens=False)["input_ids"]
        return len(ids) > self.max_tokens

    @abstractmethod
    def _compute_scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], capitalize: bool
    ) -> np.ndarray: ...


class _StatementScores(NamedTuple):
    scores: np.ndarray
    new_request_counts: np.ndarray  # of each statement, those that the previous statement does not have


class _StatementScorer(Scorer):
    """Fills each cloze with each answer, and aggregates token log-probabilities of that statement."""

    @abstractmethod
    def _build_requests(self, statements: Sequence[Statement]) -> Iterator[list[TokenRequest] | None]:
        """Yield each statement's requests, or None if it exceeds `max_tokens`."""

    def _aggregate_log_probabilities(self, log_probabilities: list[float]) -> float:
        return sum(log_probabilities)

    def _compute_scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], capitalize: bool
    ) -> np.ndarray:
        def score_cells(predictor: Predictor, rows: np.ndarray, columns: np.ndarray) -> _StatementScores:
            statements = [(clozes[row], answers[column]) for row, column in zip(rows, columns, strict=True)]
            if capitalize:
                statements = list(map(capitalize_statement, statements))
            return self._score_statements(predictor, statements)

        shape = len(clozes), len(answers)
        scores, new_request_counts = (
            values.reshape(shape) for values in score_cells(self.predictor, *np.indices(shape).reshape(2, -1))
        )
        if self.predictor.path != OPTIMIZED_PATH or self.predictor.precision == "fp32":
            return scores
        # The errors of the requests that two answers share cancel out in the difference of their scores.
        term_counts = 2 * new_request_counts[:, 1:].max(1, initial=0)
        return rescore_near_ties(
            scores,
            term_counts,
            self.predictor.precision,
            lambda rows, columns: score_cells(self._fp32_predictor, rows, columns).scores,
        )

    @cached_property
    def _fp32_predictor(self) -> Predictor:
        device = self.predictor.device
        model = build_streaming_view(self._model, device)  # a GPU may have no memory for a second copy
        return Predictor(model, self._tokenizer, device=device, precision="fp32", for_scoring=True)

    def _score_statements(self, predictor: Predictor, statements: Sequence[Statement]) -> _StatementScores:
        scores, new_request_counts = [], []
        previous_requests: list[TokenRequest] = []
        score_by_hash: dict[int, float] = {}  # statements with equal tokens must tie, even across chunks
        for start in range(0, len(statements), STATEMENTS_PER_CHUNK):
            chunk = list(self._build_requests(statements[start : start + STATEMENTS_PER_CHUNK]))
            unique_requests = dict.fromkeys(chain.from_iterable(filter(None, chunk)))
            prompts = [prompt for prompt, _ in unique_requests]
            token_ids = [token_id for _, token_id in unique_requests]
            values = predictor.compute_log_probabilities(prompts, token_ids).tolist()
            log_probabilities = dict(zip(unique_requests, values, strict=True))
            for requests in chunk:
                if requests:
                    score = self._aggregate_log_probabilities(
                        list(map(log_probabilities.__getitem__, requests))
                    )
                    scores.append(score_by_hash.setdefault(hash(tuple(requests)), score))
                else:
                    scores.append(np.nan)
                new_request_counts.append(len(set(requests or ()).difference(previous_requests)))
                previous_requests = requests or []
        return _StatementScores(np.array(scores), np.array(new_request_counts))


class CausalScorer(_StatementScorer):
    """The log-likelihood of the entire statement."""

    name = "log-likelihood"
    _adds_special_tokens = False

    def _build_requests(self, statements: Sequence[Statement]) -> Iterator[list[TokenRequest] | None]:
        encoder = CausalEncoder(self._tokenizer, self._model.config)
        encoder.check_clozes([cloze for cloze, _ in statements])
        previous_ids: tuple[int, ...] = ()
        previous_first_index = 1
        requests: list[TokenRequest] = []
        for ids, first_index in encode_statements(encoder.encode_sequences, statements):
            if len(ids) > self.max_tokens:
                yield None
                continue
            # A statement's prompts take quadratic memory, so it reuses those of the previous statement.
            shared_count = (
                count_shared_tokens(ids, previous_ids) if first_index == previous_first_index else 0
            )
            start = max(first_index, shared_count)
            new_requests = [(Prompt(ids[:end], end - 1), ids[end]) for end in range(start, len(ids))]
            requests = requests[: start - first_index] + new_requests
            previous_ids, previous_first_index = ids, first_index
            yield requests


class PseudoLikelihoodScorer(_StatementScorer):
    """The pseudo-log-likelihood: each token is masked in turn (Salazar et al. 2020)."""

    name = "original"

    def _build_requests(self, statements: Sequence[Statement]) -> Iterator[list[TokenRequest] | None]:
        texts = [answer.join(cloze) for cloze, answer in statements]
        mask = (self._tokenizer.mask_token_id,)
        encodings = encode_texts(self._tokenizer, texts, return_special_tokens_mask=True)
        count_context_tokens = cache(self._count_context_tokens)
        for row, ids in enumerate(map(tuple, encodings["input_ids"])):
            if len(ids) > self.max_tokens:
                yield None
                continue
            is_special = encodings["special_tokens_mask"][row]
            first_index = count_context_tokens(get_context(statements[row][0]))
            yield [
                (Prompt(ids[:position] + mask * (end - position) + ids[end:], position), ids[position])
                for position, end in enumerate(self._get_mask_ends(encodings, row))
                if position >= first_index and not is_special[position]
            ]

    def _count_context_tokens(self, context: str) -> int:
        """Return the index of the first token after `context`, or 0 if it is empty."""
        if not context:
            return 0
        prefix_ids, _ = get_special_token_ids(self._tokenizer)
        rows = encode_texts(self._tokenizer, [context, context.rstrip()], add_special_tokens=False)
        ids, stripped_ids = rows["input_ids"]
        # SentencePiece reads a line break as a space, which belongs to the next word.
        keeps_line_break = self._tokenizer.decode(ids[-1:]).endswith("\n")
        return len(prefix_ids) + len(ids if keeps_line_break else stripped_ids)

    def _get_mask_ends(self, encodings: Any, row: int) -> Sequence[int]:
        """Return, for each token of `row`, the end of the span that is masked to predict it."""
        return range(1, len(encodings["input_ids"][row]) + 1)


class WithinWordScorer(PseudoLikelihoodScorer):
    """The pseudo-log-likelihood, with the rest of each token's word masked too (Kauf and Ivanova 2023)."""

    name = "within-word"

    def _get_mask_ends(self, encodings: Any, row: int) -> Sequence[int]:
        word_ids = encodings.word_ids(row)
        word_ends = {word_id: position + 1 for position, word_id in enumerate(word_ids)}
        return [word_ends[word_id] for word_id in word_ids]


class SpanScorer(_StatementScorer):
    """The log-likelihood of the answer and of what follows it: T5's next sentinel, or BART's other text."""

    name = "span"

    @cached_property
    def _encoder(self) -> SpanEncoder:
        return SpanEncoder(self._tokenizer, self._model.config)

    def _build_requests(self, statements: Sequence[Statement]) -> Iterator[list[TokenRequest] | None]:
        for ids, spans in fill_clozes(self._tokenizer, *zip(*statements, strict=True)):
            source_ids, position, decoder_prefix = self._encoder.insert_sentinels(ids, spans)
            start, end = spans[0]
            target_ids = (*ids[start:end], *(self._encoder.sentinels[1:2] or ids[end:]))
            requests = [
                (Prompt(source_ids, position, decoder_prefix + target_ids[:index]), token_id)
                for index, token_id in enumerate(target_ids)
            ]
            yield requests if len(ids) <= self.max_tokens else None


class DiscriminatorScorer(_StatementScorer):
    """The mean log-probability, by ELECTRA's discriminator, that the answer's tokens are not replaced."""

    name = "discriminator"

    def _build_requests(self, statements: Sequence[Statement]) -> Iterator[list[TokenRequest] | None]:
        for ids, spans in fill_clozes(self._tokenizer, *zip(*statements, strict=True)):
            if len(ids) > self.max_tokens:
                yield None
            else:
                yield [(Prompt(tuple(ids), position), 0) for position in range(*spans[0])]

    def _aggregate_log_probabilities(self, log_probabilities: list[float]) -> float:
        return fmean(log_probabilities)


class MasksScorer(Scorer):
    """The mean log-probability of the answer's tokens, all masked at once (Kassner et al. 2021).

    Answers of equal length share a forward pass. For single-token answers, this is LAMA's scoring.
    """

    name = "masks"

    def _compute_scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], capitalize: bool
    ) -> np.ndarray:
        if capitalize:
            clozes = [(capitalize_first_letter(before), after) for before, after in clozes]
        # An answer's tokens differ after a space, at the start of the text, and attached to other text.
        boundaries = [get_boundary(before) for before, _ in clozes]
        scores = np.empty((len(clozes), len(answers)))
        for boundary in set(boundaries):
            rows = [row for row, row_boundary in enumerate(boundaries) if row_boundary == boundary]
            texts = map(capitalize_first_letter, answers) if capitalize and boundary == "start" else answers
            answer_ids = [self.encode_option(text, boundary) for text in texts]
            scores[rows] = self._score_answer_ids([clozes[row] for row in rows], answer_ids)
        return scores

    def _encode_clozes(self, clozes: Sequence[Cloze]) -> list[Prompt]:
        """Return prompts whose text around the mask has the tokens that it has around an answer.

        A mask token may absorb a preceding line break, and SentencePiece starts a new word after it.
        """
        encoder = ClozeEncoder(self._tokenizer)
        _, suffix_ids = get_special_token_ids(self._tokenizer)
        prompts = []
        for (before, after), (ids, position, _) in zip(clozes, encoder.encode(clozes), strict=True):
            preceding_ids, following_ids = ids[:position], ids[position + 1 :]
            if get_boundary(before) == "newline":
                (with_word,) = encoder.encode([(f"{before}a", "")])
                preceding_ids = with_word.ids[: with_word.position - len(self.encode_option("a", "newline"))]
            if after[:1].strip():
                following_ids = (*self.encode_option(after, "attached"), *suffix_ids)
            prompts.append(Prompt((*preceding_ids, ids[position], *following_ids), len(preceding_ids)))
        return prompts

    def _score_answer_ids(self, clozes: Sequence[Cloze], answer_ids: Sequence[list[int]]) -> np.ndarray:
        prompts = self._encode_clozes(clozes)
        scores = np.full((len(clozes), len(answer_ids)), np.nan)
        for length in sorted(set(map(len, answer_ids)) - {0}):
            columns = [column for column, ids in enumerate(answer_ids) if len(ids) == length]
            rows = [
                row for row, prompt in enumerate(prompts) if len(prompt.ids) + length - 1 <= self.max_tokens
            ]
            scores[np.ix_(rows, columns)] = self._score_equal_length_answers(
                [prompts[row] for row in rows], np.array([answer_ids[column] for column in columns])
            )
        return scores

    def _score_equal_length_answers(self, prompts: Sequence[Prompt], answer_ids: np.ndarray) -> np.ndarray:
        """Return [prompts, answers] for `prompts` with one mask each and `answer_ids` [answers, length]."""
        answer_count, length = answer_ids.shape
        device = self.predictor.device
        masks = (self._tokenizer.mask_token_id,) * length
        token_prompts = [
            Prompt(ids[:position] + masks + ids[position + 1 :], position + offset)
            for ids, position, _ in prompts
            for offset in range(length)
        ]
        targets = to_device(answer_ids.T.copy(), device)  # [length, answers]
        log_probabilities = torch.empty(len(token_prompts), answer_count, device=device)
        for indices, logits in self.predictor.compute_logits(token_prompts):
            rows = to_device(indices, device)
            log_probabilities[rows] = logits.log_softmax(1).gather(1, targets[rows % length])
        return check_finite(log_probabilities.cpu()).view(len(prompts), length, answer_count).mean(1).numpy()


_MASKED_SCORERS: dict[str, type[Scorer]] = {
    scorer_class.name: scorer_class
    for scorer_class in (WithinWordScorer, PseudoLikelihoodScorer, MasksScorer, DiscriminatorScorer)
}
_DECODER_SCORERS: dict[str | None, type[Scorer]] = {"causal": CausalScorer, "text-to-text": SpanScorer}


def make_scorer(
    model: Any,
    tokenizer: Any,
    *,
    scoring: MaskedScoring = "within-word",
    device: torch.device | None = None,
    precision: Precision = "auto",
) -> Scorer:
    """Return the scorer for a masked, causal or text-to-text model. It never modifies the model.

    `scoring` selects the method for a masked model. `device` defaults to the model's device.

    Raises:
        ModelError: If `tokenizer` is not a fast tokenizer, or `scoring` does not suit the model.
    """
    model = unwrap_model(model)
    if not tokenizer.is_fast:
        raise ModelError("Scoring answers needs a tokenizer that is built on the tokenizers library.")
    if is_discriminator(model) != (scoring == "discriminator"):
        raise ModelError(
            "ELECTRA's discriminator requires the scoring `discriminator`, which no other model supports."
        )
    scorer_class = _DECODER_SCORERS.get(get_model_kind(model.config), _MASKED_SCORERS[scoring])
    return scorer_class(model, tokenizer, device or model.device, precision)
