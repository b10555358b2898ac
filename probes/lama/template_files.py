"""The reader of LAMA's `relations.jsonl` and of `--templates`."""

import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.io.strings import fold_name
from ...core.tokenization.trigger_templates import TriggerTemplate
from ..facts.json_rows import JsonRow, read_json_rows
from ..facts.templates import SUBJECT, Template, Triggers, parse_template
from .names import index_keys_by_name, select_relations
from .official import SENTENCE_DATASETS


def read_templates(path: Path, keys: Collection[str], *, ignore_unknown: bool) -> dict[str, Template]:
    """Return the templates by relation key. One outside `keys` is an error, unless `ignore_unknown`."""
    templates: dict[str, Template] = {}
    keys_by_name = index_keys_by_name(keys)
    for row in read_json_rows(path):
        name, template = row.get_text("relation"), _parse_row(row)
        matches = keys_by_name.get(fold_name(name))
        if ignore_unknown and not matches:
            continue
        key, *other_keys = matches or select_relations(name, keys, error_prefix=f"{row.location}: ")
        if other_keys:
            raise InputError(f"{row.location}: {name} stands for several relations. Name one, such as {key}.")
        if key in SENTENCE_DATASETS:
            raise InputError(
                f"{row.location}: {key} uses the sentences in its rows, so it takes no template."
            )
        if templates.setdefault(key, template) != template:
            raise InputError(f"{row.location}: a second template for {name}. Keep one for each relation.")
    return templates


def _parse_row(row: JsonRow) -> Template:
    text = row.get_text("template")
    template = parse_template(text, row.location)
    if (field := row.get_field("triggers")) is None:
        return template
    if (triggers := _parse_triggers(field, text)) is None:
        raise InputError(
            f'{row.location}: "triggers" is invalid, or is not this template. Delete it to use the text.'
        )
    return Template(template.text, triggers)


def _parse_triggers(field: Any, text: str) -> Triggers | None:
    """Return None unless `field` is what `format_triggers` writes for the template `text`."""
    try:
        pattern, ids = TriggerTemplate(field["pattern"]), tuple(map(operator.index, field["ids"]))
        is_valid = (
            pattern.columns == [SUBJECT]
            and pattern.trigger_count == len(ids)
            and min(ids, default=0) >= 0
            and isinstance(field["vocabulary"], str)
            and JsonRow(field, Path(), 0).get_text("text") == text
        )
    except InputError, KeyError, TypeError, AttributeError:
        return None
    return Triggers(pattern, ids, field["vocabulary"]) if is_valid else None
