"""Checks for tokenizers that load without an error and then give wrong scores."""

import re
from pathlib import Path
from typing import Any

lazy from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ..errors import ModelError
from ..io.hub import ModelRepository
from ..logs import get_logger

logger = get_logger(__name__)

_MIN_ORDINARY_TOKENS = 3  # without its files, a tokenizer is built with only one or two ordinary tokens
_MAX_UNUSED_EMBEDDINGS = 128  # vocabularies are padded to a round size
_CAPITALIZED = re.compile("[A-Z][a-z]")


def check_tokenizer(
    tokenizer: Any, config: Any, label: str, location: str | None, *, is_masked: bool
) -> None:
    """Raise `ModelError` unless `tokenizer` is complete and matches the model's `config`.

    Args:
        label: The model's name in messages.
        location: The directory or Hub id of the tokenizer's files, or None for a tokenizer in memory.
    """
    check_vocabulary(tokenizer, label, location)
    used_ids = set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)
    max_unused = _MAX_UNUSED_EMBEDDINGS
    if is_masked:
        check_mask_token(tokenizer, label)
        used_ids.add(tokenizer.mask_token_id)
    else:  # the embeddings of other models are padded far more
        max_unused = max(max_unused, len(tokenizer) // 10)
    _check_size(tokenizer, max(used_ids), config, label, max_unused)


def check_mask_token(tokenizer: Any, label: str) -> None:
    if tokenizer.mask_token_id is None:
        subject = f"The tokenizer of {label}" if label else "The tokenizer"
        raise ModelError(f"{subject} has no mask token.")


def check_vocabulary(tokenizer: Any, label: str, location: str | None) -> None:
    """Raise `ModelError` if the vocabulary is empty, or is cased but lowercased by default."""
    vocabulary = tokenizer.get_vocab()
    ordinary_ids = set(vocabulary.values()) - {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    if len(ordinary_ids) < _MIN_ORDINARY_TOKENS:
        raise ModelError(
            f"{label} has no tokenizer files, so its vocabulary would be empty. "
            "Save them beside the weights with tokenizer.save_pretrained."
        )
    if getattr(tokenizer, "do_lower_case", False):
        origin = tokenizer.name_or_path  # a tokenizer in memory got the same default from these files
        _check_lowercasing(
            vocabulary, label, location or (origin if origin and Path(origin).is_dir() else None)
        )


def _check_size(tokenizer: Any, max_id: int, config: Any, label: str, max_unused: int) -> None:
    embedding_count = config.get_text_config().vocab_size
    sizes = f"The tokenizer of {label} has {len(tokenizer):,} tokens, the model {embedding_count:,}."
    is_too_small = len(tokenizer) < embedding_count - max_unused
    has_other_pad_id = getattr(config, "pad_token_id", None) not in (None, tokenizer.pad_token_id)
    if max_id >= embedding_count or (is_too_small and has_other_pad_id):
        raise ModelError(f"{sizes} Use the tokenizer that the model was trained with.")
    if is_too_small:  # also true of a model trained with a config's default size
        logger.warning(f"{sizes} Check that it is complete, and is the one that the model was trained with.")


def _check_lowercasing(vocabulary: dict[str, int], label: str, location: str | None) -> None:
    """Detect a cased vocabulary in a lowercasing tokenizer. BERT's tokenizer lowercases by default."""
    if sum(bool(_CAPITALIZED.match(token)) for token in vocabulary) < len(vocabulary) / 20:
        return
    problem = f"The tokenizer of {label} turns text to lower case, but its vocabulary is cased."
    if location is not None and "do_lower_case" not in _read_tokenizer_config(location):
        raise ModelError(f'{problem} Put "do_lower_case": false in its tokenizer_config.json.')
    logger.warning(f"{problem} Unless the model was trained that way, set do_lower_case to false.")


def _read_tokenizer_config(location: str) -> dict[str, Any]:
    repository = ModelRepository(location)
    return get_tokenizer_config(
        repository.name_or_path, revision=repository.requested_revision, local_files_only=True
    )
