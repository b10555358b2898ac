import json
import random

import pytest

from factlab.core.errors import InputError
from factlab.core.io import text as text_module
from factlab.core.io.text import read_json_lines, read_words


@pytest.mark.parametrize("seed", range(20))
def test_read_json_lines_accepts_any_line_end_and_bom(tmp_path, seed):
    rng = random.Random(seed)
    rows = [{"text": "".join(rng.choices('aé漢"\\\n\u2028\x85 ', k=8))} for _ in range(5)]
    end = rng.choice(["\n", "\r\n", "\r"])
    lines = [json.dumps({" TEXT": row["text"]}, ensure_ascii=rng.random() < 0.5) for row in rows]
    text = rng.choice([end, f" {end}\t{end}"]).join(lines) + rng.choice(["", end])
    (tmp_path / "rows").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    assert [row for _, row in read_json_lines(tmp_path / "rows")] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": ', "line 3: broken or cut-off"),
        (b'{"a": 1}\n[1]', "line 2: each line must be one JSON object"),
        (b'{"a": 1}\n{"a": "\xe9"}', "line 2: not UTF-8"),
        (b'{"a": 1}\0', "line 1: not UTF-8"),
        (b" " * 200, "line 1: over 100 characters"),
    ],
)
def test_read_json_lines_error_names_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text_module, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_json_lines(tmp_path / "rows"))


def test_read_words_keeps_words_as_text(tmp_path):
    (tmp_path / "words").write_text("NA\n007 \n\nNone\nNA\nZu\u0308rich\n", encoding="utf-8-sig")
    assert read_words(tmp_path / "words") == ["007", "NA", "None", "Zürich"]
