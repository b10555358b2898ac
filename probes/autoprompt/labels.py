"""Class labels, and the label words that stand for them in a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import InputError, suggest_names
from ...core.io.strings import normalize_nfc
from ...core.tokenization.words import encode_word, find_single_tokens, strip_word_marker

LabelWords = Mapping[str, str | Sequence[str]]  # by class: a list of words, or words separated by commas
type LabelWordIds = dict[str, list[int]]


def normalize_label(label: str) -> str:
    """Return `label` case-folded, with a spreadsheet's 1.0 or 1,0 as 1."""
    integer_part, _, decimals = label.replace(",", ".").partition(".")
    is_integer = integer_part.lstrip("-").isdecimal() and decimals in ("", "0", "00")
    return integer_part if is_integer else label.casefold()


def normalize_label_words(label_words: LabelWords, classes: Sequence[str]) -> dict[str, list[str]]:
    """Return the list of words of each of `classes`, in that order.

    Raises:
        InputError: If `label_words` has an unknown class, or a class has no words.
    """
    words_by_class: dict[str, list[str]] = {}
    for label, words in label_words.items():
        name = normalize_label(normalize_nfc(str(label).strip()))
        word_list = words.split(",") if isinstance(words, str) else words
        normalized_words = [normalize_nfc(word.strip()) for word in word_list]
        words_by_class.setdefault(name, []).extend(filter(None, normalized_words))
    for name in words_by_class:
        if name not in classes:
            hint = suggest_names(name, classes) or f" The classes: {', '.join(classes)}."
            raise InputError(f"The class {name!r} has label words but no training examples.{hint}")
    for name in classes:
        if not words_by_class.get(name):
            raise InputError(f"The class {name!r} has no label words. Give some for every class.")
    return {name: words_by_class[name] for name in classes}


def encode_label_words(label_words: LabelWords, classes: Sequence[str], tokenizer: Any) -> LabelWordIds:
    """Return the distinct token ids of each of `classes`, in that order.

    Raises:
        InputError: If a word is not one token, or if two classes share a token.
    """
    words_by_class = {
        name: [strip_word_marker(tokenizer, word) for word in words]
        for name, words in normalize_label_words(label_words, classes).items()
    }
    ids_by_word = find_single_tokens(tokenizer, [word for words in words_by_class.values() for word in words])
    classes_by_id: dict[int, str] = {}
    word_ids: LabelWordIds = {name: [] for name in words_by_class}
    for name, words in words_by_class.items():
        for word in words:
            if word not in ids_by_word:
                pieces = " ".join(tokenizer.convert_ids_to_tokens(encode_word(tokenizer, word)))
                raise InputError(
                    f"The label word {word!r} of {name} is not one token for this model, but {pieces}."
                )
            token_id = ids_by_word[word]
            if token_id not in classes_by_id:
                classes_by_id[token_id] = name
                word_ids[name].append(token_id)
            elif classes_by_id[token_id] != name:
                raise InputError(
                    f"The label word {word!r} is a token of both {classes_by_id[token_id]} and {name}."
                )
    return word_ids
