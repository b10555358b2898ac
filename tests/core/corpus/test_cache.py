import errno
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from factlab.core.corpus import Corpus, cache
from factlab.core.errors import InputError
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from support.builders import build_tokenizer, generate_documents

TEXTS = generate_documents(0)


@pytest.fixture
def write_calls(monkeypatch):
    """Write a.txt, and return a list that gains an item each time a corpus is tokenized."""
    Path("a.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    calls, write = [], cache._write_tokens
    monkeypatch.setattr(cache, "_write_tokens", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


def tokenize_documents(source="a.txt", kind="cased", **options):
    corpus = Corpus(source, **options) if isinstance(source, str) else source
    with cache.tokenize_corpus(corpus, TextTokenizer.load(build_tokenizer(kind)), progress=False) as tokens:
        return [tokens.tokens[start:stop].tolist() for start, stop in pairwise(tokens.offsets)]


def list_cache_entries():
    return [path for path in Path("cache/corpora").iterdir() if path.is_dir()]


EXPECTED = build_tokenizer("cased")(TEXTS, add_special_tokens=False)["input_ids"]


def test_cache_key_depends_on_content_options_and_tokenizer(write_calls):
    assert tokenize_documents() == tokenize_documents(shutil.copy("a.txt", "b.txt")) == EXPECTED
    assert len(write_calls) == 1
    tokenize_documents(kind="uncased")
    tokenize_documents(document="file")
    Path("a.txt").write_text("\n\n".join(TEXTS[::-1]), encoding="utf-8")
    assert tokenize_documents() == EXPECTED[::-1]
    assert len(write_calls) == 4


def test_tokenize_corpus_does_not_cache_documents_from_memory():
    assert tokenize_documents(iter(TEXTS)) == EXPECTED
    assert list_cache_entries() == []


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "summary.json"])
def test_corrupt_cache_is_rebuilt(write_calls, name):
    tokenize_documents()
    path = list_cache_entries()[0] / name
    path.write_bytes(path.read_bytes()[:-8])
    assert tokenize_documents() == EXPECTED
    assert len(write_calls) == 2


@pytest.mark.usefixtures("write_calls")
def test_full_disk_leaves_no_cache(monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        tokenize_documents()
    assert list_cache_entries() == []


@pytest.mark.usefixtures("write_calls")
def test_modified_file_is_not_cached():
    corpus = Corpus("a.txt")
    Path("a.txt").write_text("Paris")
    with pytest.raises(InputError, match="changed while"):
        tokenize_documents(corpus)
    assert list_cache_entries() == []


def test_concurrent_calls_tokenize_once(write_calls):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tokenize_documents, ["a.txt"] * 3)) == [EXPECTED] * 3
    assert len(write_calls) == 1


def test_write_offsets_raises_when_file_does_not_fit():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            cache.write_offsets(Path(), np.arange(100))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
