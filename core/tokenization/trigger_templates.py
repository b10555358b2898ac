"""Templates with trigger slots, such as `{sentence} [T] [T] [P] .`, and their token ids."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InputError
from ..io.hashing import hash_json
from ..io.strings import is_encodable, normalize_nfc
from .cloze import Cloze, ClozeEncoder, Prompt

TRIGGER = "[T]"
PREDICTION = "[P]"
_SLOT = re.compile(r"(\[[TP]\])")
_FIELD = re.compile(r"\{([^{}]+)\}")
_SPECIAL_TOKEN = re.compile(r"\[(?:CLS|SEP|MASK)\]|</?s>|<mask>")
_MALFORMED_MARKUP = re.compile(r"\[ *[tp] *\]|\[ +[TP] *\]|\[[TP] +\]|[{}]")
_MAX_CHARACTERS_PER_TOKEN = 100

Fields = Mapping[str, str]  # a row's texts by column name


class EncodedTemplate(NamedTuple):
    """An encoded row whose trigger slots still hold mask tokens."""

    ids: tuple[int, ...]
    trigger_positions: tuple[int, ...]  # the positions of the trigger slots
    mask_position: int
    is_truncated: bool

    def build_prompt(self, trigger_ids: Sequence[int]) -> Prompt:
        ids = list(self.ids)
        for position, token_id in zip(self.trigger_positions, trigger_ids, strict=True):
            ids[position] = token_id
        return Prompt(tuple(ids), self.mask_position)


@dataclass(frozen=True)
class TriggerTemplate:
    text: str

    def __post_init__(self) -> None:
        if not is_encodable(self.text):
            raise InputError("The template is not UTF-8 text.")
        problem = None
        if self.text.count(PREDICTION) != 1:
            problem = f"needs exactly one {PREDICTION}, where the model predicts"
        elif not self.columns:
            problem = "names no column. Put one in braces, as in {text}"
        elif match := _SPECIAL_TOKEN.search(self.text):
            problem = f"has {match[0]}, which would be read as text. Special tokens are added automatically"
        elif match := _MALFORMED_MARKUP.search(_FIELD.sub("", self.text)):
            problem = f"has a stray {match[0]}. Write {TRIGGER}, {PREDICTION} and {{column}}"
        if problem:
            raise InputError(f"The template {self.text[:200]!r} {problem}.")

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(_FIELD.findall(self.text)))

    @property
    def trigger_count(self) -> int:
        return self.text.count(TRIGGER)

    def fill_triggers(self, replacements: Sequence[str]) -> str:
        """Return the text with each trigger slot, and the spaces before it, replaced in order."""
        remaining = iter(replacements)
        return re.sub(r" *\[T\]", lambda _: next(remaining), self.text).strip()

    def build_cloze(self, fields: Fields, max_characters: int | None = None) -> Cloze:
        """Return a cloze with a gap for each slot, and each field truncated to `max_characters`."""

        def get_field_text(match: re.Match[str]) -> str:
            return _truncate_text(fields[match[1]], max_characters)

        # Splitting comes first, so that braces and slots inside a field stay text.
        pieces = _SLOT.split(normalize_nfc(self.text))[::2]
        return tuple(_FIELD.sub(get_field_text, piece) for piece in pieces)

    def encode(self, rows: Sequence[Fields], tokenizer: Any, max_tokens: int) -> list[EncodedTemplate]:
        """Encode each row. If it exceeds `max_tokens`, its longest fields are truncated at their ends."""
        encoder = ClozeEncoder(tokenizer)
        mask_id = tokenizer.mask_token_id
        prediction_index = _SLOT.findall(self.text).index(PREDICTION)
        max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        prompts = encoder.encode([self.build_cloze(fields, max_characters) for fields in rows])
        encoded_rows = []
        for fields, prompt in zip(rows, prompts, strict=True):
            ids = prompt.ids
            field_length = max(len(fields[column]) for column in self.columns)
            is_truncated = len(ids) > max_tokens or field_length > max_characters
            if len(ids) > max_tokens:
                ids = self._encode_truncated(fields, encoder, max_tokens, min(max_characters, field_length))
            positions = [position for position, id_ in enumerate(ids) if id_ == mask_id]
            mask_position = positions.pop(prediction_index)
            encoded_rows.append(EncodedTemplate(ids, tuple(positions), mask_position, is_truncated))
        return encoded_rows

    def _encode_truncated(
        self, fields: Fields, encoder: ClozeEncoder, max_tokens: int, max_characters: int
    ) -> tuple[int, ...]:
        """Return the ids for the largest field length that fits in `max_tokens`, found by bisection."""
        best_ids = None
        low, high = 0, max_characters
        while high - low > 1:
            middle = (low + high) // 2
            ids = encoder.encode([self.build_cloze(fields, middle)])[0].ids
            if len(ids) <= max_tokens:
                best_ids, low = ids, middle
            else:
                high = middle
        if best_ids is None:
            raise InputError(f"The template alone reaches the model's limit of {max_tokens:,} tokens.")
        return best_ids


def _truncate_text(text: str, max_characters: int | None) -> str:
    """Truncate `text` between words, or at `max_characters` if it has no spaces."""
    if max_characters is None or len(text) <= max_characters:
        return text
    return text[: max_characters + 1].rpartition(" ")[0].rstrip() or text[:max_characters]


def hash_vocabulary(tokenizer: Any) -> str:
    """Return a hash that is equal for tokenizers whose ids denote the same tokens."""
    return hash_json(tokenizer.get_vocab())[:16]
