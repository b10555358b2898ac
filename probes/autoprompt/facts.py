"""The task `facts`: searches triggers for each T-REx relation, and scores them with `probe lama`."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import InputError
from ...core.identity import select_conditions
from ...core.intervals import mean_of_means
from ...core.records import Result
from ...core.result_schemas import AutoPromptProvenance, AutoPromptSettings
from ...core.tokenization.trigger_templates import PREDICTION, TriggerTemplate, hash_vocabulary
from ...core.tokenization.words import decode_tokens, find_single_tokens
from ..base import Evaluation
from ..context import EvaluationContext
from ..facts.templates import SUBJECT, Triggers, format_triggers, write_templates
from ..lama import probe_lama
from .config import AutoPromptConfig
from .context import SearchContext
from .fact_data import FactData, FactPair
from .frozen_model import FrozenModel, LabeledExamples
from .objectives import AnswerTokenObjective
from .prompts import build_initial_triggers, spell_tokens
from .search import TriggerSearch


def evaluate_facts(
    model: FrozenModel,
    data: FactData,
    config: AutoPromptConfig,
    seed: int,
    evaluation_context: EvaluationContext,
) -> Evaluation:
    """Search each relation's triggers, and score them on LAMA beside its manual templates."""
    initial_triggers = build_initial_triggers(config.triggers, data.pattern, model.tokenizer)
    # All relations are encoded first, so that an unusable one fails before any search.
    encoded_splits = {
        key: [_encode_facts(model, data.pattern, key, split[key]) for split in (data.train, data.held_out)]
        for key in data.train
    }
    task_settings = {
        "data_sha256": data.sha256,
        "template": data.pattern.text,
        "start": initial_triggers if config.triggers else None,
    }
    context = SearchContext(model, config, seed, evaluation_context, task_settings)

    token_texts = _decode_vocabulary(model)
    time_limit_seconds = config.time_limit_seconds / len(encoded_splits)
    templates, searches = [], {}
    for key, (train, held_out) in encoded_splits.items():
        is_allowed = _find_allowed_triggers(token_texts, [*data.train[key], *data.held_out[key]])
        search = TriggerSearch(
            model=model,
            objective=AnswerTokenObjective(),
            train=train,
            held_out=held_out,
            is_candidate=model.is_regular_token & is_allowed,
            settings=config.search,
            seed=seed,
            allows_masks=False,
        )
        relation = key.removeprefix("TREx/")
        state = context.run_search(relation, search, data.pattern, initial_triggers, time_limit_seconds)
        templates.append(_build_template_row(relation, data.pattern, state.best["triggers"], model.tokenizer))
        searches[key] = context.describe_search(state) | {"training_facts": len(train)}

    searched_result, manual_result = _run_lama(context, data, templates)
    items = _add_baseline_columns(searched_result.items, manual_result.items, data)
    scores = _compute_scores(items, searched_result, manual_result)
    settings: AutoPromptSettings = {
        **context.settings,
        "iterations": [summary["iterations"] for summary in searches.values()],
        "lama": select_conditions(manual_result.settings),
    }
    provenance: AutoPromptProvenance = {
        **context.build_provenance(data.origin, searches),
        "lama_data": searched_result.provenance["data"],
        "templates": templates,
    }
    return Evaluation(
        task=config.task,
        settings=settings,
        scores=scores,
        items=items,
        partial=scores["TREx"]["partial"],
        provenance=provenance,
    )


def _encode_facts(
    model: FrozenModel, pattern: TriggerTemplate, relation_key: str, facts: list[FactPair]
) -> LabeledExamples:
    """Encode the facts whose answer is one token."""
    answer_ids = find_single_tokens(model.tokenizer, {answer for _, answer in facts})
    usable_facts = [(subject, answer) for subject, answer in facts if answer in answer_ids]
    if not usable_facts:
        raise InputError(
            f"No answer in a file of {relation_key} is one token for this model. Exclude it with --relations."
        )
    rows = [{SUBJECT: subject} for subject, _ in usable_facts]
    labels = np.array([answer_ids[answer] for _, answer in usable_facts])
    return LabeledExamples(pattern.encode(rows, model.tokenizer, model.max_tokens), labels)


def _decode_vocabulary(model: FrozenModel) -> list[str]:
    """Return a text for each embedding. Those after the last regular token get an empty one."""
    token_count = int(np.flatnonzero(model.is_regular_token).max()) + 1
    padding_count = len(model.is_regular_token) - token_count
    return decode_tokens(model.tokenizer, range(token_count)) + [""] * padding_count


def _find_allowed_triggers(token_texts: list[str], facts: list[FactPair]) -> np.ndarray:
    """Return, by id, whether a token is not an answer, not capitalized, and has no square bracket.

    In a template's text, a bracket could be parsed as part of a slot.
    """
    answers = {answer.casefold() for _, answer in facts}
    return np.array(
        [
            not (text[:1].isupper() or text.casefold() in answers or "[" in text or "]" in text)
            for text in token_texts
        ]
    )


def _build_template_row(
    relation: str, pattern: TriggerTemplate, trigger_ids: list[int], tokenizer: Any
) -> dict[str, Any]:
    """Return a row of the file that `probe lama --templates` reads."""
    text = pattern.fill_triggers([token.text for token in spell_tokens(trigger_ids, tokenizer)])
    text = text.replace(f"{{{SUBJECT}}}", "[X]").replace(PREDICTION, "[Y]")
    triggers = Triggers(pattern, tuple(trigger_ids), hash_vocabulary(tokenizer))
    return {"relation": relation, "template": text, "triggers": format_triggers(text, triggers)}


def _run_lama(
    context: SearchContext, data: FactData, templates: list[dict[str, Any]]
) -> tuple[Result, Result]:
    """Return LAMA's results with `templates`, and with its manual templates."""
    model = context.model
    arguments: dict[str, Any] = {
        **data.lama_arguments,
        "precision": model.precision,
        "progress": context.config.progress,
    }
    with tempfile.TemporaryDirectory() as directory:
        templates_path = Path(directory, "templates.jsonl")
        write_templates(templates_path, templates)
        searched_result = probe_lama(model.module, model.tokenizer, templates=templates_path, **arguments)
    return searched_result, probe_lama(model.module, model.tokenizer, **arguments)


def _add_baseline_columns(items: pd.DataFrame, manual_items: pd.DataFrame, data: FactData) -> pd.DataFrame:
    majority_answers = {
        key: Counter(answer for _, answer in facts).most_common(1)[0][0] for key, facts in data.train.items()
    }
    seen_triples = {(key, *fact) for key in data.train for fact in [*data.train[key], *data.held_out[key]]}
    triples = zip(items["relation"], items["subject"], items["object"], strict=True)
    return items.assign(
        manual_rank=manual_items["rank"],
        majority_correct=items["object"] == items["relation"].map(majority_answers),
        also_in_training=[triple in seen_triples for triple in triples],
    )


def _compute_scores(
    items: pd.DataFrame, searched_result: Result, manual_result: Result
) -> dict[str, dict[str, Any]]:
    """Return the score entries of `searched_result`, with both baselines added."""
    scores = {}
    for key, entry in searched_result.scores.items():
        is_relation = "/" in key
        rows = items[items["relation"] == key] if is_relation else items
        scores[key] = entry | {
            "manual": {name: manual_result.scores[key][name] for name in ("mrr", "p@1", "p@10", "ci95")},
            "majority": _score_majority_baseline(rows),
            "also_in_training": int(rows["also_in_training"].sum()),
        }
    return scores


def _score_majority_baseline(items: pd.DataFrame) -> dict[str, Any]:
    """Return the macro-averaged P@1 of predicting each relation's most frequent training answer."""
    groups = [values.to_numpy(float) for _, values in items.groupby("relation")["majority_correct"]]
    mean, interval = mean_of_means(groups) if groups else (None, None)
    return {"p@1": mean, "ci95": {"p@1": interval}}
