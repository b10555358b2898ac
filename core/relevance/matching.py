"""Loads a relevance table, and checks it against the tokenizer that it will be used with."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from ..tokenization.text_tokenizer import TextTokenizer
from .table import VALID_VALUES_DESCRIPTION, RelevanceTable, load_relevance

type RelevanceSpec = RelevanceTable | str | Path

# Tokenizers with one vocabulary may still differ in case, accents and splitting. Their serialized forms
# cannot be compared, since saving and loading can change those without changing any ids.
_COMPARISON_TEXT = "The Émigré's well-known café opened in Paris, and then in 東京 (1941)."


def to_relevance_table(spec: RelevanceSpec) -> RelevanceTable:
    return spec if isinstance(spec, RelevanceTable) else load_relevance(Path(spec).expanduser())


def load_matching_table(spec: RelevanceSpec, tokenizer: Any) -> RelevanceTable:
    """Return the table of `spec`.

    Raises:
        InputError: If it was built with a tokenizer other than `tokenizer`, or has invalid values.
    """
    table = to_relevance_table(spec)
    table_name = "The relevance table" if table is spec else spec
    expected, actual = TextTokenizer.load(tokenizer), table.tokenizer
    has_same_vocabulary = expected.tokens == actual.tokens
    if not has_same_vocabulary or expected.encode(_COMPARISON_TEXT) != actual.encode(_COMPARISON_TEXT):
        difference = "splits text differently" if has_same_vocabulary else "has another vocabulary"
        raise InputError(
            f"{table_name} was made with another tokenizer: "
            f"{actual.name} {difference} than {expected.name}. Build one with this tokenizer."
        )
    if not table.has_valid_values:
        raise InputError(f"{table_name} needs {VALID_VALUES_DESCRIPTION}.")
    return table
