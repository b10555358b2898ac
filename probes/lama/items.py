"""Evaluates one model on one relation, which gives a row of ranks and predictions for each fact."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from ...core.backends.predictor import Predictor
from ...core.errors import InputError, ModelError
from ...core.tokenization.cloze import MASK, ClozeEncoder, Prompt
from ...core.tokenization.prompt_encoders import create_prompt_encoder
from ...core.tokenization.trigger_templates import hash_vocabulary
from ..facts.ranks import compute_majority_ranks, rank_answers
from ..facts.templates import SUBJECT
from .candidates import Candidates
from .examples import RelationExamples
from .official import get_dataset_name
from .protocols import EvaluationProtocol

COLUMN_TYPES = {
    "dataset": "string",
    "relation": "string",
    "row": "int64",
    "uuid": "string",
    "subject": "string",
    "predicate": "string",
    "object": "string",
    "answers": "object",
    "prompt": "string",
    "rank": "Int64",
    "filtered_rank": "Int64",
    "baseline_rank": "Int64",
    "probability": "float32",
    "predictions": "object",
    "probabilities": "object",
    "masks": "int64",
    "cut": "bool",
    "one_token": "bool",
}


@dataclass(frozen=True)
class EncodedRelation:
    relation_examples: RelationExamples  # without those that are too long for the protocol
    prompts: list[Prompt]
    is_truncated: list[bool]

    @property
    def token_count(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)


def encode_relation(
    relation: RelationExamples,
    protocol: EvaluationProtocol,
    tokenizer: Any,
    model_config: Any,
    max_tokens: int,
) -> EncodedRelation:
    encoder = create_prompt_encoder(tokenizer, model_config)
    triggers = relation.relation.template and relation.relation.template.triggers
    if isinstance(encoder, ClozeEncoder) and triggers and triggers.vocabulary == hash_vocabulary(tokenizer):
        if not set(triggers.ids) <= set(tokenizer.get_vocab().values()):
            raise InputError(f"The template of {relation.key} has ids that its vocabulary lacks.")
        rows = [{SUBJECT: example.fact.subject} for example in relation.examples]
        templates = triggers.pattern.encode(rows, tokenizer, max_tokens)
        prompts = [template.build_prompt(triggers.ids) for template in templates]
        return EncodedRelation(relation, prompts, [template.is_truncated for template in templates])

    prompts = encoder.encode([example.cloze for example in relation.examples])
    if max_text_tokens := protocol.max_text_tokens:
        is_too_long = [encoder.count_text_tokens(prompt) > max_text_tokens for prompt in prompts]
        relation = relation.skip_examples(is_too_long, f"over {max_text_tokens} tokens")
        prompts = [prompt for prompt, skip in zip(prompts, is_too_long, strict=True) if not skip]
    return EncodedRelation(
        relation,
        [encoder.truncate_context(prompt, max_tokens) for prompt in prompts],
        [len(prompt.ids) > max_tokens for prompt in prompts],
    )


def create_empty_items() -> pd.DataFrame:
    return pd.DataFrame(columns=list(COLUMN_TYPES)).astype(COLUMN_TYPES)


def evaluate_relation(
    encoded: EncodedRelation,
    protocol: EvaluationProtocol,
    candidates: Candidates,
    predictor: Predictor,
    on_progress: Callable[[float], None],
) -> pd.DataFrame:
    """Return the items of one relation. `on_progress` receives the token count of each finished batch."""
    relation, examples = encoded.relation_examples.relation, encoded.relation_examples.examples

    @cache
    def find_columns(words: Iterable[str]) -> list[int]:
        return sorted({column for word in words for column in candidates.columns.get(word, ())})

    answer_columns = [find_columns(example.answers) for example in examples]
    is_one_token = np.array([bool(columns) for columns in answer_columns])
    lengths = np.array([len(prompt.ids) for prompt in encoded.prompts])
    ranks = rank_answers(
        predictor,
        encoded.prompts,
        [columns or [0] for columns in answer_columns],  # a placeholder, whose rank is discarded below
        [find_columns(example.true_answers) for example in examples],
        candidates.is_ranked,
        candidates.logit_bias,
        on_batch=lambda indices: on_progress(int(lengths[indices].sum())),
    )
    if not ranks.is_finite.all():
        prompt_text = MASK.join(examples[int(ranks.is_finite.argmin())].cloze)
        raise ModelError(
            f"The model gives NaN or infinite logits in {relation.key}, as for {prompt_text[:80]!r}. "
            "Its weights may have diverged."
        )
    has_rank = is_one_token & (ranks.vocabulary_rank <= (protocol.top_k or np.inf))
    items = {
        "dataset": get_dataset_name(relation.key),
        "relation": relation.key,
        "row": [example.row for example in examples],
        "uuid": [relation.uuids[example.row] for example in examples],
        "subject": [example.fact.subject for example in examples],
        "predicate": [example.fact.predicate for example in examples],
        "object": [example.fact.object for example in examples],
        "answers": [list(example.answers) for example in examples],
        "prompt": [MASK.join(example.cloze) for example in examples],
        "rank": np.where(has_rank, ranks.rank, np.nan),
        "filtered_rank": np.where(has_rank, ranks.filtered_rank, np.nan),
        "baseline_rank": compute_majority_ranks([example.answers for example in examples], protocol.top_k),
        "probability": np.where(is_one_token, ranks.probability, 0),
        "predictions": [[candidates.texts[column] for column in row] for row in ranks.top_columns.tolist()],
        "probabilities": list(ranks.top_probabilities),
        "masks": [len(example.cloze) - 1 for example in examples],
        "cut": encoded.is_truncated,
        "one_token": is_one_token,
    }
    return pd.DataFrame(items).astype(COLUMN_TYPES)
