import bz2
import gzip
import json
import lzma
from pathlib import Path

import pandas as pd
import pyarrow
import pytest

from factlab.core.corpus import Corpus
from factlab.core.corpus.sources import to_corpus, validate_documents
from factlab.core.errors import InputError
from factlab.core.io import limits
from support.builders import write_json_lines

TEXTS = ["Zürich is a city.", "NA", "漢字 [MASK]"]
JSON_LINES = "".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in TEXTS)
ARTICLES = "".join(f'<doc id="1" url="u" title="A &amp; B">\nA & B\n\n{text}\n\n</doc>\n' for text in TEXTS)
CONTENTS = {"a.txt": "\n".join(TEXTS), "a.JSONL": JSON_LINES, "wiki_00": ARTICLES, "wiki_01": JSON_LINES}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_corpus_reads_same_documents_from_every_format(name, suffix, encoding, end):
    path = Path("corpus/AA", name + suffix)
    path.parent.mkdir(parents=True)
    path.write_bytes(COMPRESSORS[suffix](CONTENTS[name].replace("\n", end).encode(encoding)))
    corpus, byte_counts = Corpus("corpus"), []
    assert list(corpus.read_documents(byte_counts.append)) == TEXTS
    assert sum(byte_counts) == corpus.size


def test_corpus_reads_parquet_column_with_nulls():
    pd.DataFrame({"body": [*TEXTS, None], "text": 1}).to_parquet("a.parquet", row_group_size=2)
    assert list(Corpus("a.parquet", text_column="Body").read_documents()) == [*TEXTS, ""]


def test_corpus_reads_dataset_through_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    write_json_lines(tmp_path / "set/train.jsonl", [{"body": text} for text in TEXTS])
    write_json_lines(tmp_path / "set/test.jsonl", [{"body": "held out"}])
    train, test = (Corpus(source, text_column="body") for source in ("hf:set", "hf:set:default:test"))
    assert (list(train), list(test)) == (TEXTS, ["held out"])
    assert (
        Corpus("hf:set", text_column="body").compute_hashes()
        == train.compute_hashes()
        != test.compute_hashes()
    )
    with pytest.raises(InputError, match="Those found: body"):
        list(Corpus("hf:set"))
    with pytest.raises(InputError, match="Cannot load the dataset hf:set::nothing"):
        Corpus("hf:set::nothing")


@pytest.mark.parametrize(
    ("unit", "from_text", "from_rows"),
    [
        ("auto", ["a", "b", "c"], ["a\nb\n\nc", "d"]),
        ("line", ["a", "b", "c"], ["a", "b", "c", "d"]),
        ("paragraph", ["a\nb", "c"], ["a\nb", "c", "d"]),
        ("file", ["a\nb\n\nc"], ["a\nb\n\nc\nd"]),
    ],
)
def test_corpus_splits_documents_by_unit(unit, from_text, from_rows):
    Path("a.txt").write_text("a\nb\n\nc\n")
    write_json_lines(Path("a.jsonl"), [{"text": "a\nb\n\nc"}, {"text": "d"}])
    assert list(Corpus("a.txt", document=unit)) == from_text
    assert list(Corpus("a.jsonl", document=unit)) == from_rows


def test_corpus_follows_symlinks_once_and_skips_other_files(capsys):
    for name in ("c/b.txt", "c/README.md", "c/.git/x.txt", "c/plot.png", "elsewhere/a.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("c/a").symlink_to(Path("elsewhere").absolute())
    Path("c/loop").symlink_to(Path("c").absolute())
    assert list(Corpus("c", "c/b.txt")) == ["elsewhere/a.txt", "c/b.txt"]
    assert "Left out 2 of the files in c" in capsys.readouterr().err


def test_corpus_skips_only_identical_compressed_copy():
    Path("c").mkdir()
    Path("c/a.txt").write_text("one")
    Path("c/a.txt.gz").write_bytes(gzip.compress(b"one"))
    Path("c/a.txt.xz").write_bytes(lzma.compress(b"two"))
    assert list(Corpus("c")) == ["one", "two"]


@pytest.mark.parametrize(
    "source", [["a.txt"], pd.DataFrame({"text": TEXTS}), {"text": TEXTS}, ["a\ud800"], [b"a"]]
)
def test_validate_documents_rejects_non_documents(source):
    Path("a.txt").write_text("a")
    with pytest.raises(InputError):
        list(validate_documents(to_corpus(source)))


LONG_TEXT = "".join(f"line {number}\n" for number in range(5000)).encode()
INVALID_FILES = [
    (
        "a.jsonl",
        b'{"text": "a"}\n{"title": "b", "body": "c"}',
        "a.jsonl, line 2: no column 'text'. Those found: title, body",
    ),
    ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2: broken or cut-off"),
    ("a.jsonl", b'{"text": ["a"]}', "line 1: 'text' holds list"),
    ("a.txt", b"a\nb\xff\n", "a.txt, line 2: not UTF-8"),
    ("a.txt", gzip.compress(LONG_TEXT, mtime=0), "a.txt, line 1: not UTF-8"),
    ("a.txt.gz", LONG_TEXT, "line 1: the archive is cut off or damaged"),
    *(
        (f"a.txt{suffix}", compress(LONG_TEXT)[:-20], "the archive is cut off")
        for suffix, compress in COMPRESSORS.items()
        if suffix
    ),
    ("a.parquet", pd.DataFrame({"text": TEXTS}).to_parquet()[:-20], "cut off, damaged or not Parquet"),
    ("a.parquet", pd.DataFrame({"body": TEXTS}).to_parquet(), "Those found: body"),
    ("wiki_00", ARTICLES.encode()[:-10], "wiki_00, line 13: this <doc> is never closed"),
    ("dump.xml-p1p9", b"<mediawiki xmlns>\n<page>", "it is not plain text"),
    ("a.csv", b"id,text\n1,a", "cannot be .csv"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    INVALID_FILES,
    ids=[f"{name} {message}" for name, _, message in INVALID_FILES],
)
def test_corpus_error_names_invalid_file(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError) as caught:
        list(Corpus(name))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "document"),
    [("one\n" * 9, "file"), ("one\n" * 9, "paragraph"), ("<doc id=\n" + "a\n" * 9, "auto")],
)
def test_document_size_is_limited_but_corpus_size_is_not(monkeypatch, text, document):
    monkeypatch.setattr(limits, "MAX_FILE_ROWS", 8)
    Path("lines.txt").write_text("one\n" * 9)
    Path("long.txt").write_text(text)
    assert len(list(Corpus("lines.txt"))) == 9
    with pytest.raises(InputError, match=r"A document of long\.txt is over 8 lines"):
        list(Corpus("long.txt", document=document))
