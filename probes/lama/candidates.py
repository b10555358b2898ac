"""The tokens among which a model's answer is ranked."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.io.hashing import hash_json
from ...core.relevance.table import RelevanceTable
from ...core.result_schemas import CandidateSettings
from ...core.tokenization.words import decode_tokens, find_single_tokens


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """One model's columns of logits."""

    token_ids: list[int] | None  # the token of each column; None for the full vocabulary in order
    texts: list[str]  # the display text of each column
    columns: dict[str, list[int]]  # by each answer that is a candidate
    identity: CandidateSettings  # equal for models whose scores are comparable
    is_ranked: np.ndarray | None = None  # whether each column counts toward a rank; None for all
    logit_bias: np.ndarray | None = None
    relevance_hash: str | None = None  # of the table that `logit_bias` comes from

    @property
    def size(self) -> int:
        return len(self.texts) if self.is_ranked is None else int(self.is_ranked.sum())

    def with_logit_bias(self, table: RelevanceTable) -> Candidates:
        """Return a copy in which each token's odds are multiplied by its masking rate x loss weight."""
        factors = (table.tokens["rate"] * table.tokens["weight"]).to_numpy()
        ids = np.arange(len(self.texts)) if self.token_ids is None else np.array(self.token_ids)
        factors = np.append(factors, 0)[ids.clip(max=len(factors))]  # there may be more logits than tokens
        if not factors.any():
            raise InputError("The table of --tilt gives every candidate a rate or weight of 0.")
        with np.errstate(divide="ignore"):
            logit_bias = np.log(factors).astype(np.float32)
        return replace(self, logit_bias=logit_bias, relevance_hash=table.content_hash)


def build_shared_candidates(
    tokenizers: Sequence[Any], logit_counts: Sequence[int], words: list[str] | None, answers: Iterable[str]
) -> list[Candidates]:
    """Return the `lama` protocol's candidates: the `words` that are one token for every model.

    Without `words`, models that have the same vocabulary rank all of it.
    """
    answers = sorted(answers)
    identity: CandidateSettings
    if words is None:
        vocabularies = list(map(_decode_vocabulary, tokenizers, logit_counts, strict=True))
        if all(tokenizer.get_vocab() == tokenizers[0].get_vocab() for tokenizer in tokenizers[1:]):
            identity = {"words": len(tokenizers[0]), "sha256": hash_json(tokenizers[0].get_vocab())}
            return [
                _build_candidates(tokenizer, None, texts, answers, identity)
                for tokenizer, texts in zip(tokenizers, vocabularies, strict=True)
            ]
        words = sorted({text for texts in vocabularies for text in texts if text})
    token_maps = [find_single_tokens(tokenizer, words) for tokenizer in tokenizers]
    shared_words = [word for word in words if all(word in token_map for token_map in token_maps)]
    if not shared_words:
        raise InputError("No word of the candidate list is one token for every model. Give another --vocab.")
    identity = {"words": len(shared_words), "sha256": hash_json(shared_words)}
    all_candidates = []
    for tokenizer, token_map in zip(tokenizers, token_maps, strict=True):
        token_ids = sorted({token_map[word] for word in shared_words})
        texts = decode_tokens(tokenizer, token_ids)
        all_candidates.append(_build_candidates(tokenizer, token_ids, texts, answers, identity))
    return all_candidates


def _build_candidates(
    tokenizer: Any,
    token_ids: list[int] | None,
    texts: list[str],
    answers: list[str],
    identity: CandidateSettings,
) -> Candidates:
    token_columns = {token: column for column, token in enumerate(token_ids or range(len(texts)))}
    columns = {
        answer: [token_columns[token]]
        for answer, token in find_single_tokens(tokenizer, answers).items()
        if token in token_columns
    }
    return Candidates(token_ids=token_ids, texts=texts, columns=columns, identity=identity)


def build_lowercase_candidates(
    tokenizer: Any, logit_count: int, words: list[str] | None, answers: set[str]
) -> Candidates:
    """Return the `paper` protocol's candidates: all tokens, of which those in `words` count toward a rank."""
    texts = _decode_vocabulary(tokenizer, logit_count)
    lowercase_texts = [text.lower() for text in texts]
    columns = defaultdict(list)
    for column, text in enumerate(lowercase_texts):
        if text in answers:
            columns[text].append(column)
    ranked_words = {word.lower() for word in words or ()}
    return Candidates(
        token_ids=None,
        texts=texts,
        columns=dict(columns),
        identity={"words": len(ranked_words) or None, "sha256": hash_json(sorted(ranked_words))},
        is_ranked=np.array([text in ranked_words for text in lowercase_texts]) if words else None,
    )


def _decode_vocabulary(tokenizer: Any, logit_count: int) -> list[str]:
    """Return the text of each logit's token; it is empty for a logit beyond the vocabulary."""
    token_count = min(logit_count, max(tokenizer.get_vocab().values()) + 1)
    return decode_tokens(tokenizer, range(token_count)) + [""] * (logit_count - token_count)
