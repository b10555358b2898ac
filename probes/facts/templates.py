"""Templates such as `[X] was born in [Y] .`"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from ...core.errors import InputError
from ...core.io.atomic import atomic_write
from ...core.tokenization.cloze import MASK, Cloze, TemplateCloze
from ...core.tokenization.trigger_templates import TriggerTemplate

SUBJECT = "subject"


@dataclass(frozen=True)
class Triggers:
    """A template that AutoPrompt found, as token ids. Tokenizing its text would give other ids."""

    pattern: TriggerTemplate  # its only column is `SUBJECT`
    ids: tuple[int, ...]
    vocabulary: str  # the hash of the vocabulary that the ids belong to


@dataclass(frozen=True)
class Template:
    text: str
    triggers: Triggers | None = None

    @property
    def identity(self) -> str | list[str | int]:
        """The template in a result's settings."""
        if self.triggers is None:
            return self.text
        return [self.text, self.triggers.pattern.text, *self.triggers.ids]

    def build_cloze(self, subject: str) -> Cloze:
        return TemplateCloze(self.text, {"[X]": subject})


def parse_template(text: str, location: str) -> Template:
    """Return the template, or raise an `InputError` that starts with `location`."""
    if "[X]" not in text and text.count("{}") == 1:  # ROME's form, in which the answer comes last
        text = text.replace("{}", "[X]")
        if "[Y]" not in text:
            text += "[Y]" if text[-1].isspace() else " [Y]"
    if "[X]" not in text or text.count("[Y]") != 1 or MASK in text:
        raise InputError(
            f"{location}: the template {text[:80]!r} needs [X] for the subject, "
            f"one [Y] for the answer and no {MASK}."
        )
    return Template(text)


def write_templates(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def format_triggers(text: str, triggers: Triggers) -> dict[str, Any]:
    """Return the "triggers" field of a templates file, for the template `text`."""
    return {
        "pattern": triggers.pattern.text,
        "ids": triggers.ids,
        "vocabulary": triggers.vocabulary,
        "text": text,
    }
