import gzip
import random
import textwrap
from pathlib import Path

import pytest

from factlab.core.corpus import Corpus
from factlab.core.errors import InputError

WORDS = [
    "a",
    "an",
    "the",
    "of",
    "in",
    "river",
    "mountain",
    "well-known",
    "observatory",
    "was",
    "founded",
    "near",
    "by",
    "Oslo",
    "Lisbon",
    "1874",
]


def generate_sentences(count, seed=0):
    rng = random.Random(seed)
    return [f"The {' '.join(rng.choices(WORDS, k=rng.randint(4, 24)))}." for _ in range(count)]


def generate_paragraphs(count, sentence_count=4):
    return [" ".join(generate_sentences(sentence_count, seed)) for seed in range(count)]


def wrap_paragraphs(paragraphs, width=80, separator="\n\n"):
    return separator.join(textwrap.fill(paragraph, width) for paragraph in paragraphs) + "\n"


def read_documents(text, **options):
    Path("corpus.txt").write_text(text, encoding="utf-8")
    return list(Corpus("corpus.txt", **options))


@pytest.mark.parametrize("width", [40, 60, 72, 79, 80, 100, 120, 160])
@pytest.mark.parametrize(("count", "sentence_count"), [(1, 12), (3, 4), (60, 2), (400, 6)])
def test_wrapped_file_gives_its_paragraphs_at_any_index(width, count, sentence_count):
    sentences, paragraphs = generate_sentences(50), generate_paragraphs(count, sentence_count)
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text("\n".join(sentences))
    Path("corpus/b.txt.gz").write_bytes(gzip.compress(wrap_paragraphs(paragraphs, width).encode()))
    Path("corpus/c.txt").write_text("\n".join(sentences))
    assert list(Corpus("corpus")) == [*sentences, *paragraphs, *sentences]


@pytest.mark.parametrize("convert", [str.upper, str.lower, str.title, lambda text: text.replace(".", "")])
def test_wrapped_text_is_detected_without_case_or_punctuation(convert):
    paragraphs = list(map(convert, generate_paragraphs(20)))
    assert read_documents(wrap_paragraphs(paragraphs)) == paragraphs


def test_wrapped_text_keeps_its_headings_and_lists():
    preamble = ["Contents\nChapter 1\nChapter 2", "https://example.org/" + "x" * 150]
    paragraphs = generate_paragraphs(20)
    assert read_documents("\n\n".join([*preamble, wrap_paragraphs(paragraphs)])) == [*preamble, *paragraphs]


def test_wrapped_chinese_is_joined_without_spaces():
    paragraphs = ["这条河流经城市的北部并在港口附近入海。" * count for count in range(5, 12)]
    assert read_documents(wrap_paragraphs(paragraphs, 36)) == paragraphs


AMBIGUOUS_TEXTS = {
    "no blank lines": wrap_paragraphs(generate_paragraphs(20), separator="\n"),
    "one long block": wrap_paragraphs(generate_paragraphs(1, 500)),
    "no punctuation": wrap_paragraphs(generate_paragraphs(1, 50)).replace(".", ""),
    "double-spaced": wrap_paragraphs(generate_paragraphs(20)).replace("\n", "\n\n"),
    "lines first": "\n".join([*generate_sentences(1500), wrap_paragraphs(generate_paragraphs(400))]),
    "lines last": "\n".join([wrap_paragraphs(generate_paragraphs(400)), *generate_sentences(1500)]),
}


@pytest.mark.parametrize("name", AMBIGUOUS_TEXTS)
def test_ambiguous_wrapping_asks_for_document_option(name):
    text = AMBIGUOUS_TEXTS[name]
    with pytest.raises(InputError, match=r"corpus\.txt .*--document"):
        read_documents(text)
    assert read_documents(text, document="line") == list(filter(None, text.splitlines()))
    (document,) = read_documents(text, document="file")
    assert "".join(document.split()) == "".join(text.split())


SENTENCES = generate_sentences(2000)
UNWRAPPED_LINES = {
    "sentences": SENTENCES,
    "sentences in blocks": [line * bool(index % 7) for index, line in enumerate(SENTENCES)],
    "sentences of similar length": [line for line in SENTENCES if 72 <= len(line) <= 80],
    "lower case": [line.lower().rstrip(".") for line in SENTENCES],
    "sorted by length": sorted((line.lower().rstrip(".") for line in SENTENCES), key=len),
    "truncated": [paragraph[:80].strip() for paragraph in generate_paragraphs(300)],
    "documents": generate_paragraphs(300),
    "template": [
        f"item{index} was made in the town of place{index * 7} in the year 1874" for index in range(300)
    ],
    "one quoted email": [*SENTENCES, *wrap_paragraphs(generate_paragraphs(8)).splitlines(), *SENTENCES],
}


@pytest.mark.parametrize("name", UNWRAPPED_LINES)
def test_unwrapped_file_gives_its_lines(name):
    lines = UNWRAPPED_LINES[name]
    assert read_documents("\n".join(lines)) == list(filter(None, lines))
