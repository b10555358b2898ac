"""Runs the shards of `probe qa`, and builds a result's settings, scores and provenance."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ...core.config import format_flags
from ...core.errors import InputError
from ...core.identity import describe_limit
from ...core.io.hashing import hash_json
from ...core.result_schemas import BackendProvenance
from ...core.tokenization.chat import REASONING_START
from ..base import Evaluation
from ..context import EvaluationContext
from ..facts.aggregation import aggregate_metrics
from ..input_columns import build_input_columns, join_input_columns
from .answering import TOO_LONG_REASON, Answerer
from .config import QaConfig
from .data import QaData, hash_rows
from .items import build_shards
from .protocols import FILE_PROTOCOL, POPQA

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "exact_match": "Exact match",
    "f1": "F1",
    "contains": "Contains",
    "abstained": "Abstained",
    "echo": "Echo",
    "majority": "Majority",
}
_COMPARED_METRICS = ["accuracy", "exact_match", "f1"]
_RANKING_PROTOCOL = "factlab ranking 1"
_RANKING_REASON = "a masked model ranks the relation's answers, and does not generate one"


class AnsweringSetup(NamedTuple):
    """How one model answers."""

    answerer: Answerer
    precision: str
    backend: BackendProvenance
    scoring: str = "generation"  # or a masked model's scoring
    is_chat: bool = False
    max_new_tokens: int | None = None
    identity: Any = None  # what decides its answers besides `model_sha256`, such as the chat template


def evaluate_questions(
    config: QaConfig, data: QaData, setup: AnsweringSetup, context: EvaluationContext
) -> Evaluation:
    protocol, is_ranking = data.protocol, setup.scoring != "generation"
    settings = _build_settings(config, data, setup, context)
    shard_items = context.run_shards(protocol.task, settings, list(build_shards(data, setup.answerer)))
    all_items = pd.concat(shard_items).sort_values("row", ignore_index=True)
    skipped_items = all_items[all_items["skipped"].notna()]
    items = all_items[all_items["skipped"].isna()].drop(columns="skipped").reset_index(drop=True)
    reason_counts = Counter(skipped_items["skipped"])
    if items.empty:
        remedy = (
            "Decrease --num-fewshot or --max-new-tokens"
            if TOO_LONG_REASON in reason_counts
            else "Pass --tokenizer"
        )
        raise InputError(
            f"{context.handle.name} can be asked no question: {'; '.join(reason_counts)}. {remedy}."
        )
    # An empty prediction's confidence is 0 by definition, so those alone would be perfectly calibrated.
    text_confidences = items["confidence"][items["prediction"].str.strip() != ""]
    if len(text_confidences) and text_confidences.isna().all():
        items["confidence"] = math.nan
    skip_counts = data.count_skipped()
    for key, reason in zip(skipped_items["relation"], skipped_items["skipped"], strict=True):
        skip_counts[key][reason] += 1
    scores = aggregate_metrics(items, list(METRIC_LABELS), "facts", skip_counts)
    scores[protocol.dataset] |= {
        "unfinished": int((items["finish_reason"] == "length").sum()),
        "reasoning": int(items["prediction"].str.lstrip().str.startswith(REASONING_START).sum()),
        "no_confidence": int(items["confidence"].isna().sum()),
        "held_out": len(data.source.questions) - len(data.scored_questions),
        "fewer_examples": sum(len(request.examples) < settings["num_fewshot"] for request in data.requests),
    }

    table = data.source.table
    lines = [table.rows[row].line for row in items["row"]]
    joined_items = join_input_columns(items, build_input_columns(table, lines, ["question", "answer"]))
    return Evaluation(
        task=protocol.task,
        settings=settings,
        scores=scores,
        items=joined_items,
        partial=[
            *data.partial,
            *([_RANKING_REASON] if is_ranking else []),
            *(f"{count:,} questions skipped ({reason})" for reason, count in reason_counts.items()),
        ],
        provenance={
            **setup.backend,
            "probed_together": context.model_labels,
            "title": f"questions of {Path(data.origin).name}"
            if protocol is FILE_PROTOCOL
            else protocol.dataset,
            "data": data.origin,
            "inputs": {" ".join([protocol.task, data.origin, *table.headers.values()]): data.content_hash},
            "command": _build_rerun_command(config, data),
            "compared": _COMPARED_METRICS,
            "mean_over": "facts",
            "measures": METRIC_LABELS,
            "input_columns": list(joined_items.columns[items.shape[1] :]),
            "protocol_departures": [] if is_ranking else _list_departures(config, data, setup),
        },
    )


def _build_settings(
    config: QaConfig, data: QaData, setup: AnsweringSetup, context: EvaluationContext
) -> dict[str, Any]:
    is_generation = setup.scoring == "generation"
    example_count = data.example_count if is_generation else 0
    model_settings = context.handle.describe_setup(setup.precision)
    return {
        "protocol": data.protocol.name if is_generation else _RANKING_PROTOCOL,
        "relations": {key: hash_rows(questions) for key, questions in data.group_by_score_key().items()},
        **describe_limit(config.limit),
        "scoring": setup.scoring,
        "num_fewshot": example_count,
        "examples": data.examples_hash if example_count else None,
        "chat_template": setup.is_chat,
        "max_new_tokens": setup.max_new_tokens,
        **model_settings,
        "model_sha256": hash_json([model_settings["model_sha256"], setup.identity])[:16],
    }


def _list_departures(config: QaConfig, data: QaData, setup: AnsweringSetup) -> list[str]:
    """Return the differences from the protocol's source, besides the shot count and the chat template."""
    protocol, departures = data.protocol, []
    if protocol is POPQA and data.example_count:
        draw = (
            "one draw of examples for each relation" if config.examples is None else "examples of --examples"
        )
        departures.append(f"{draw}, not a draw for each question")
    elif protocol is not FILE_PROTOCOL and data.example_count:
        departures.append("one draw of examples, not a draw for each question")
    if setup.max_new_tokens != protocol.max_new_tokens:
        departures.append(f"at most {setup.max_new_tokens:,} new tokens, not {protocol.max_new_tokens}")
    return departures


def _build_rerun_command(config: QaConfig, data: QaData) -> list[str]:
    """Return the arguments of `probe` that reproduce the result, without the models."""
    examples = config.examples
    if isinstance(examples, str | os.PathLike):
        examples = Path(examples).expanduser().absolute()
    elif examples is not None:  # a table in memory is identified by its content
        examples = f"{type(examples).__name__}-{data.examples_hash[:8]}"
    flags = {
        "data": None if config.data is None else Path(config.data).expanduser().absolute(),
        **config.table_arguments,
        "limit": config.limit,
        "num_fewshot": config.num_fewshot,
        "examples": examples,
        "fewshot_seed": config.fewshot_seed or None,
        "chat_template": config.chat_template,
        "no_chat_template": config.chat_template is False,
        "max_new_tokens": config.max_new_tokens,
    }
    return ["qa", data.origin if data.protocol is FILE_PROTOCOL else data.protocol.task, *format_flags(flags)]
