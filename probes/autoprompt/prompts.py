"""A classification prompt as token ids, its file format, and its conversion to another vocabulary."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import orjson

from ...core.errors import InputError, summarize_error
from ...core.io.atomic import atomic_write
from ...core.io.strings import normalize_nfc
from ...core.io.text import read_json
from ...core.logs import get_logger
from ...core.records import Record
from ...core.schema import check_format_version, validate_schema
from ...core.tokenization.cloze import MASK
from ...core.tokenization.trigger_templates import TRIGGER, TriggerTemplate, hash_vocabulary
from ...core.tokenization.words import encode_word, find_single_tokens, get_token_spelling
from .labels import LabelWordIds, encode_label_words

logger = get_logger(__name__)

FORMAT = 1

type PromptSpec = FoundPrompt | Record | str | Path


class PromptToken(NamedTuple):
    id: int
    text: str  # with a leading space if it starts a word; " [MASK]" for the mask token


class PromptFile(TypedDict):
    """The JSON of a `FoundPrompt`, in a prompt file and in a result's provenance."""

    format: int
    text: NotRequired[str]
    template: str
    triggers: list[tuple[int, str]]
    label_words: dict[str, list[tuple[int, str]]]
    vocabulary: str
    searched_on: list[str]


@dataclass(frozen=True, kw_only=True)
class FoundPrompt:
    """A template with its trigger tokens and label words. The field names are keys of `PromptFile`."""

    template: str
    triggers: list[PromptToken]
    label_words: dict[str, list[PromptToken]]  # by class, in sorted order
    vocabulary: str  # the hash of the vocabulary that the ids belong to
    searched_on: list[str] = field(default_factory=list, compare=False)  # the hash of each search's data

    @classmethod
    def from_ids(
        cls, pattern: TriggerTemplate, trigger_ids: Sequence[int], word_ids: LabelWordIds, tokenizer: Any
    ) -> FoundPrompt:
        return cls(
            template=pattern.text,
            triggers=spell_tokens(trigger_ids, tokenizer),
            label_words={name: spell_tokens(word_ids[name], tokenizer) for name in sorted(word_ids)},
            vocabulary=hash_vocabulary(tokenizer),
        )

    @property
    def pattern(self) -> TriggerTemplate:
        return TriggerTemplate(self.template)

    @property
    def text(self) -> str:
        """The template with its triggers, for display. It may tokenize to other ids."""
        return self.pattern.fill_triggers([token.text for token in self.triggers])

    @property
    def trigger_ids(self) -> list[int]:
        return [token.id for token in self.triggers]

    @property
    def word_ids(self) -> LabelWordIds:
        return {name: [token.id for token in tokens] for name, tokens in self.label_words.items()}

    def to_dict(self) -> PromptFile:
        """Return the JSON content, with each token as a list, so that it equals a parsed prompt file."""
        return orjson.loads(orjson.dumps({"format": FORMAT, "text": self.text} | asdict(self), default=list))

    def save(self, path: str | Path) -> None:
        with atomic_write(Path(path).expanduser()) as temporary_path:
            temporary_path.write_bytes(orjson.dumps(self.to_dict(), option=orjson.OPT_INDENT_2) + b"\n")

    def adapt_to_tokenizer(self, tokenizer: Any, word_ids: LabelWordIds | None = None) -> FoundPrompt:
        """Return this prompt with the ids of `tokenizer`, and with `word_ids` as its label words if given.

        For another vocabulary, each token is encoded as a word, so one trigger may become several.
        """
        if self.vocabulary == hash_vocabulary(tokenizer):
            self._validate_ids(tokenizer)
            pattern, trigger_ids = self.pattern, self.trigger_ids
            word_ids = word_ids or self.word_ids
        else:
            pattern, trigger_ids = self._convert_triggers(tokenizer)
            word_ids = word_ids or self._convert_label_words(tokenizer)
        return replace(self.from_ids(pattern, trigger_ids, word_ids, tokenizer), searched_on=self.searched_on)

    def _validate_ids(self, tokenizer: Any) -> None:
        """Raise `InputError` if the file was edited so that its ids and texts disagree."""
        ids = set(self.trigger_ids).union(*self.word_ids.values())
        are_known = ids.issubset(tokenizer.get_vocab().values())
        if not are_known or self != self.from_ids(self.pattern, self.trigger_ids, self.word_ids, tokenizer):
            raise InputError("The prompt's ids do not spell its text. Use --triggers instead.")

    def _convert_triggers(self, tokenizer: Any) -> tuple[TriggerTemplate, list[int]]:
        """Return the template with a slot for each new token, and those tokens' ids."""
        ids_by_trigger = [_encode_triggers(token.text, tokenizer) for token in self.triggers]
        pattern = TriggerTemplate(
            self.pattern.fill_triggers([f" {TRIGGER}" * len(ids) for ids in ids_by_trigger])
        )
        trigger_ids = [token_id for ids in ids_by_trigger for token_id in ids]
        text = pattern.fill_triggers([token.text for token in spell_tokens(trigger_ids, tokenizer)])
        logger.warning(
            f"This model has another vocabulary, so the prompt's tokens are encoded as words: {text}"
        )
        return pattern, trigger_ids

    def _convert_label_words(self, tokenizer: Any) -> LabelWordIds:
        """Return the ids of the label words that are one token for `tokenizer`."""
        retained_words = {}
        for name, tokens in self.label_words.items():
            words = [token.text.strip() for token in tokens]
            ids_by_word = find_single_tokens(tokenizer, words)
            retained_words[name] = [word for word in words if word in ids_by_word]
            if not retained_words[name]:
                raise InputError(
                    f"No label word of {name} ({', '.join(words)}) is one token for this model. "
                    "Give others with --label-words."
                )
        description = "; ".join(f"{name}: {', '.join(words)}" for name, words in retained_words.items())
        logger.warning(f"Only the label words that are one token for this model are used. {description}")
        return encode_label_words(retained_words, list(retained_words), tokenizer)


def load_prompt(source: PromptSpec) -> FoundPrompt:
    """Return the prompt of a prompt file, of a classification result, or of such a result's JSON file."""
    if isinstance(source, FoundPrompt):
        return source
    content: Any
    if isinstance(source, str | Path):
        content = read_json(Path(source).expanduser())
    else:
        content = {"provenance": getattr(source, "provenance", None)}
    with suppress(KeyError, TypeError):
        content = content["provenance"]["prompt"]
    try:
        check_format_version(content, FORMAT, "it")
        validate_schema(content, PromptFile)
        return _parse_prompt(content)
    except (ValueError, InputError) as error:
        raise InputError(
            f"{str(source)[:200]} is not a classifier's prompt that factlab saved ({summarize_error(error)})."
        ) from error


def spell_tokens(ids: Sequence[int], tokenizer: Any) -> list[PromptToken]:
    return [
        PromptToken(id_, f" {MASK}" if id_ == tokenizer.mask_token_id else get_token_spelling(tokenizer, id_))
        for id_ in ids
    ]


def build_initial_triggers(text: str | None, pattern: TriggerTemplate, tokenizer: Any) -> list[int]:
    """Return one id for each trigger slot of `pattern`: the tokens of `text`, or masks if it is None."""
    if text is None:
        return [tokenizer.mask_token_id] * pattern.trigger_count
    ids = _encode_triggers(text, tokenizer)
    if len(ids) != pattern.trigger_count:
        raise InputError(
            f"--triggers is {len(ids)} tokens ({' '.join(tokenizer.convert_ids_to_tokens(ids))}), "
            f"but the template has {pattern.trigger_count}. Change either, or pad --triggers with {MASK}."
        )
    return ids


def _encode_triggers(text: str, tokenizer: Any) -> list[int]:
    """Return the ids of the words of `text` as they are inside a sentence. [MASK] is the mask token."""
    ids: list[int] = []
    for word in normalize_nfc(text).split():
        ids += [tokenizer.mask_token_id] if word == MASK else encode_word(tokenizer, word)
    return ids


def _parse_prompt(content: PromptFile) -> FoundPrompt:
    prompt = FoundPrompt(
        template=content["template"],
        triggers=list(map(PromptToken._make, content["triggers"])),
        label_words={
            name: list(map(PromptToken._make, tokens))
            for name, tokens in sorted(content["label_words"].items())
        },
        vocabulary=content["vocabulary"],
        searched_on=content["searched_on"],
    )
    if len(prompt.triggers) != prompt.pattern.trigger_count:
        raise ValueError(f"it has {len(prompt.triggers)} triggers for {prompt.pattern.trigger_count} slots")
    if not prompt.label_words or not all(prompt.label_words.values()):
        raise ValueError("a class has no label words")
    return prompt
