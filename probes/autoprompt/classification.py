"""A classification task: selects label words, searches, and scores the prompt and its baselines."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...core.distributed import get_distributed_context
from ...core.errors import InputError
from ...core.intervals import mean_of_means
from ...core.logs import get_logger
from ...core.result_schemas import AutoPromptProvenance, AutoPromptScoreEntry, AutoPromptSettings
from ...core.tokenization.trigger_templates import Fields, TriggerTemplate
from ..base import Evaluation
from ..context import EvaluationContext
from .config import AutoPromptConfig
from .context import SearchContext
from .data import ClassificationData, ClassificationSplits
from .frozen_model import FrozenModel, LabeledExamples
from .label_word_search import find_label_words
from .labels import LabelWordIds, encode_label_words
from .objectives import ClassificationObjective
from .prompts import FoundPrompt, build_initial_triggers
from .readers import ClassificationExample
from .search import SearchState, TriggerSearch

logger = get_logger(__name__)

_LABEL_WORDS_STATE = "label-words"


class _PromptDraft(NamedTuple):
    """A prompt whose label words may not have been selected yet."""

    pattern: TriggerTemplate
    triggers: list[int]
    word_ids: LabelWordIds | None


def predict_classes(model: FrozenModel, prompt: FoundPrompt, rows: Sequence[Fields]) -> pd.DataFrame:
    """Return each row's `prediction`, its class `probabilities`, and whether it was truncated (`cut`).

    The probabilities are normalized over the label words, and are in the order of `prompt.label_words`.
    """
    inputs = prompt.pattern.encode(rows, model.tokenizer, model.max_tokens)
    objective = ClassificationObjective(list(prompt.word_ids.values()))
    classes = list(prompt.label_words)
    prompts = [encoded.build_prompt(prompt.trigger_ids) for encoded in inputs]
    class_logits = model.reduce_logits(
        prompts, objective.token_ids, lambda _, logits: objective.compute_class_logits(logits), len(classes)
    )
    return pd.DataFrame(
        {
            "prediction": [classes[index] for index in class_logits.argmax(1).tolist()],
            "probabilities": list(class_logits.softmax(1).numpy()),
            "cut": [encoded.is_truncated for encoded in inputs],
        }
    )


def evaluate_classification(
    model: FrozenModel,
    data: ClassificationData,
    config: AutoPromptConfig,
    seed: int,
    evaluation_context: EvaluationContext,
) -> Evaluation:
    """Search on the training rows, select a prompt on the held-out rows, and score it on the test rows."""
    splits, saved_prompt, tokenizer = data.splits, data.saved_prompt, model.tokenizer
    initial = _build_initial_prompt(data, config, tokenizer)
    manual = _build_manual_prompt(config, initial.pattern, splits.classes, tokenizer)
    task_settings = {
        "data_sha256": splits.sha256,
        "template": initial.pattern.text,
        "from_prompt": saved_prompt is not None,
        "start": initial.triggers if saved_prompt or config.triggers else None,
        "label_words": initial.word_ids,
        "manual": [config.manual_template, manual.word_ids if manual and config.manual_words else None],
    }
    context = SearchContext(model, config, seed, evaluation_context, task_settings)
    prompt, state = _search_prompt(context, splits, initial)

    data_hashes = {*(saved_prompt.searched_on if saved_prompt else ()), splits.search_sha256[:16]}
    prompt = replace(prompt, searched_on=sorted(data_hashes))
    partial = list(splits.partial)
    if len(data_hashes) > 1 and config.task == "custom" and config.test is None:
        partial.append("the prompt was found on other data, which may hold these test rows")

    manual_prompt = None
    if manual:
        manual_prompt = FoundPrompt.from_ids(
            manual.pattern, [], manual.word_ids or prompt.word_ids, tokenizer
        )
    items = _predict_test_rows(model, splits.test, prompt, manual_prompt)
    settings: AutoPromptSettings = {**context.settings, "iterations": state.iteration}
    return Evaluation(
        task=config.task,
        settings=settings,
        scores={config.task: _compute_scores(items, splits, state, partial, has_manual=manual is not None)},
        items=items,
        partial=partial,
        provenance=_build_provenance(context, splits, state, prompt, manual_prompt),
    )


def _build_initial_prompt(data: ClassificationData, config: AutoPromptConfig, tokenizer: Any) -> _PromptDraft:
    word_ids = None
    if config.label_words:
        word_ids = encode_label_words(config.label_words, data.splits.classes, tokenizer)
    if data.saved_prompt:
        prompt = data.saved_prompt.adapt_to_tokenizer(tokenizer, word_ids)
        return _PromptDraft(prompt.pattern, prompt.trigger_ids, prompt.word_ids)
    pattern = config.pattern
    return _PromptDraft(pattern, build_initial_triggers(config.triggers, pattern, tokenizer), word_ids)


def _build_manual_prompt(
    config: AutoPromptConfig, pattern: TriggerTemplate, classes: list[str], tokenizer: Any
) -> _PromptDraft | None:
    """Return the manual baseline, or None if the task's default words do not suit `tokenizer`.

    A task without a manual prompt uses `pattern` without its triggers, and the search's label words.
    """
    text = config.manual_template or config.defaults.manual_template
    text = text or pattern.fill_triggers([""] * pattern.trigger_count)
    words = config.manual_words or config.defaults.manual_words
    try:
        manual_pattern = TriggerTemplate(text)
        word_ids = encode_label_words(words, classes, tokenizer) if words else None
    except InputError as error:
        if config.manual_words:
            raise
        if get_distributed_context().is_rank_zero:
            logger.warning(f"{error} The manual baseline is skipped; --manual-words can give it other words.")
        return None
    return _PromptDraft(manual_pattern, [], word_ids)


def _search_prompt(
    context: SearchContext, splits: ClassificationSplits, initial: _PromptDraft
) -> tuple[FoundPrompt, SearchState]:
    """Return the prompt with the best held-out score, and the final state of the search."""
    model, config, classes = context.model, context.config, splits.classes

    def encode_examples(examples: list[ClassificationExample]) -> LabeledExamples:
        rows = [example.fields for example in examples]
        labels = np.array([classes.index(example.label) for example in examples])
        return LabeledExamples(initial.pattern.encode(rows, model.tokenizer, model.max_tokens), labels)

    needs_training_rows = config.search.iterations or not initial.word_ids
    train = encode_examples(splits.train if needs_training_rows else [])
    held_out = encode_examples(splits.held_out)
    word_ids = initial.word_ids or _select_label_words(context, classes, initial.triggers, train)
    search = TriggerSearch(
        model=model,
        objective=ClassificationObjective([word_ids[name] for name in classes]),
        train=train,
        held_out=held_out,
        is_candidate=model.is_regular_token,
        settings=config.search,
        seed=context.seed,
    )
    state = context.run_search(
        config.task, search, initial.pattern, initial.triggers, config.time_limit_seconds
    )
    return FoundPrompt.from_ids(initial.pattern, state.best["triggers"], word_ids, model.tokenizer), state


def _select_label_words(
    context: SearchContext, classes: list[str], triggers: list[int], train: LabeledExamples
) -> LabelWordIds:
    """Return the label words that an interrupted run selected, or select and save them."""
    if saved_state := context.restore_state(_LABEL_WORDS_STATE):
        return saved_state["words"]
    if context.progress:
        logger.info("Selecting label words.")
    start_time = time.perf_counter()
    find_words = functools.partial(find_label_words, context.model, triggers, train, context.seed)
    word_ids = dict(zip(classes, context.model.distributed.run_on_rank_zero(find_words), strict=True))
    context.save_state(_LABEL_WORDS_STATE, {"words": word_ids, "seconds": time.perf_counter() - start_time})
    return word_ids


def _predict_test_rows(
    model: FrozenModel,
    examples: list[ClassificationExample],
    prompt: FoundPrompt,
    manual_prompt: FoundPrompt | None,
) -> pd.DataFrame:
    rows = [example.fields for example in examples]
    items = pd.DataFrame(
        {
            "row": [example.row_index for example in examples],
            "texts": [list(row.values()) for row in rows],
            "label": [example.label for example in examples],
        }
    ).join(predict_classes(model, prompt, rows))
    items["manual_prediction"] = (
        predict_classes(model, manual_prompt, rows)["prediction"] if manual_prompt else None
    )
    items["correct"] = items["prediction"] == items["label"]
    return items


def _compute_scores(
    items: pd.DataFrame,
    splits: ClassificationSplits,
    state: SearchState,
    partial: list[str],
    *,
    has_manual: bool,
) -> AutoPromptScoreEntry:
    majority_class, dropped_count = splits.majority_class, splits.dropped_test_count
    accuracy = _compute_accuracy(items["correct"])
    return {
        "n": len(items),
        "accuracy": accuracy["accuracy"],
        "ci95": accuracy["ci95"],
        "majority": _compute_accuracy(items["label"] == majority_class) | {"class": majority_class},
        "manual": _compute_accuracy(items["manual_prediction"] == items["label"]) if has_manual else None,
        "held_out": {"n": len(splits.held_out), "accuracy": state.best["held_out"]},
        "cut": int(items["cut"].sum()),
        "also_in_training": splits.count_seen_test_rows() + dropped_count,
        "skipped": {"also in the training data": dropped_count} if dropped_count else {},
        "partial": partial,
    }


def _compute_accuracy(is_correct: pd.Series) -> dict[str, Any]:
    mean, interval = mean_of_means([is_correct.to_numpy(float)])
    return {"accuracy": mean, "ci95": {"accuracy": interval}}


def _build_provenance(
    context: SearchContext,
    splits: ClassificationSplits,
    state: SearchState,
    prompt: FoundPrompt,
    manual_prompt: FoundPrompt | None,
) -> AutoPromptProvenance:
    config = context.config
    return {
        **context.build_provenance(splits.origin, context.describe_search(state)),
        "inputs": splits.input_hashes,
        "has_usual_template": prompt.template == config.defaults.template,
        "dev": str(Path(config.dev).expanduser().absolute()) if config.dev else None,
        "test": str(Path(config.test).expanduser().absolute()) if config.test else None,
        "label_column": config.label_column,
        "classes": splits.classes,
        "columns": list(splits.test[0].fields),
        "training_rows": len(splits.train),
        "prompt": dict(prompt.to_dict()),
        "manual_prompt": dict(manual_prompt.to_dict()) if manual_prompt else None,
    }
