"""Filling a template with a task's texts."""

import pytest

from factlab.probes.finetune.formats.templates import fill_template
from support.builders import MAX_POSITIONS, build_tokenizer


@pytest.mark.parametrize("tokenizer_kind", ["cased", "byte-level", "sentencepiece"])
def test_fill_template_truncates_texts_and_ignores_their_slots(tokenizer_kind):
    tokenizer = build_tokenizer(tokenizer_kind)
    rows = [("[X2] [Y]", "Rome"), ("Paris " * 90, "Rome " * 40)]
    (short_cloze, long_cloze), is_truncated = fill_template(
        "[X1] or [X2]? [Y].", rows, tokenizer, MAX_POSITIONS
    )
    assert is_truncated.tolist() == [False, True]
    assert short_cloze == ("[X2] [Y] or Rome? ", ".")
    assert long_cloze[0].endswith("Rome? ")
    assert MAX_POSITIONS - 12 < len(tokenizer("".join(long_cloze))["input_ids"]) <= MAX_POSITIONS
