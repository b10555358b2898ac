import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

from factlab.core.system import parse_size
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from factlab.relevance import build_relevance, load_relevance
from support.builders import build_tokenizer, generate_documents, write_json_lines

TEXTS = [text.replace("漢", "a") for text in generate_documents(0, 60)]
SENTENCE = " ".join(TEXTS[0].split()[:6]) + " [red] $x^$ \x1b[2J"
BUILD_MODULE = ["-m", "factlab.relevance", "build"]


@pytest.fixture
def run_build(relevance, bert_directory):
    write_json_lines(Path("corpus.jsonl"), [{"body": text} for text in [*TEXTS, " ", None]])
    default_flags = ["--tokenizer", bert_directory, "--out", "table.parquet", "--text-column", "body"]
    return lambda *flags, corpus="corpus.jsonl": relevance("build", corpus, *default_flags, *flags)


def test_build_stores_settings_and_tokenizer(run_build):
    result = run_build("--window", 11, "--segment", 10, "--ceiling", 25, "--rate-range", 0.15, 0.55, "--json")
    metadata, table = json.loads(result.stdout), load_relevance("table.parquet")
    tokenizer = build_tokenizer("cased")
    expected = build_relevance(TEXTS, tokenizer, window=11, segment=10, ceiling=25, rate_range=(0.15, 0.55))
    pd.testing.assert_frame_equal(table.tokens, expected.tokens)
    assert (table.settings, table.ceiling) == (expected.settings, 25)
    fingerprint = TextTokenizer.load(tokenizer).fingerprint
    assert metadata["tokenizer"]["fingerprint"] == table.tokenizer.fingerprint == fingerprint
    assert (metadata["corpus"]["documents"], metadata["corpus"]["blank_documents"]) == (60, 2)
    rows = pd.read_parquet("table.parquet")
    assert list(rows)[:5] == ["token", "count", "relevance", "rate", "weight"]
    assert rows["token"].tolist() == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))


@pytest.mark.parametrize(
    ("corpus", "flags", "message"),
    [
        ("nothing", "", "no file or directory nothing"),
        ("empty", "", "empty has no .txt"),
        ("blank.txt", "", "has no column 'body'"),
        ("corpus.jsonl", "--rate-range 0.19 0.19", "Give --ceiling"),
        ("blank.txt", "--text-column text", "blank.txt has no text: 2 documents"),
        ("corpus.jsonl", "--text-column text", "Those found: body"),
        ("corpus.jsonl", "--mean-rate 19", "must lie within --rate-range"),
        ("corpus.jsonl", "--mean-rate 0.49", "cannot reach"),
        ("corpus.jsonl", "--mean-rate 0.2 --ceiling 3", "not both"),
        ("corpus.jsonl", "--window 0", "--window must be"),
        ("corpus.jsonl", "--weight-range 5 1", "the lower first"),
        ("corpus.jsonl", "--memory 4", "with its unit"),
        ("corpus.jsonl", "--tokenizer empty", "Cannot load a tokenizer from empty"),
        ("corpus.jsonl", "--tokenizer blank.txt", "not a tokenizer.json"),
        ("corpus.jsonl", "--out corpus.jsonl", "is not a relevance table, so it is not replaced"),
        ("corpus.jsonl", "--out blank.txt/table.parquet", "Cannot write"),
    ],
)
def test_build_rejects_invalid_input_without_output(run_build, corpus, flags, message):
    Path("empty").mkdir()
    Path("blank.txt").write_text("\n \n")
    result = run_build(*flags.split(), corpus=corpus)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not Path("table.parquet").exists()


@pytest.mark.parametrize(("text", "size"), [("2GB", 2 * 10**9), ("1.5g", 15 * 10**8), ("512 MiB", 2**29)])
def test_memory_flag_accepts_units(text, size):
    assert parse_size(text) == size


@pytest.mark.slow
@pytest.mark.parametrize("source", ["set", "hf:set"])
def test_build_without_torch_matches_python_api(bert_directory, tmp_path, source):
    write_json_lines(Path("set/train.jsonl"), [{"text": text} for text in TEXTS])
    command = [sys.executable, *BUILD_MODULE, source, f"--tokenizer={bert_directory}", "--out=table"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    subprocess.run(command, check=True, env=os.environ | offline, timeout=240)
    actual, expected = load_relevance("table"), build_relevance(TEXTS, bert_directory)
    pd.testing.assert_frame_equal(actual.tokens, expected.tokens, check_exact=True)
    assert actual.tokenizer.fingerprint == expected.tokenizer.fingerprint


@pytest.mark.slow
def test_build_on_three_ranks_matches_single_process(bert_directory):
    write_json_lines(Path("corpus.jsonl"), [{"text": text} for text in generate_documents(0)])
    tokenizer_path = str(bert_directory / "tokenizer.json")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    arguments = ["corpus.jsonl", f"--tokenizer={tokenizer_path}", "--out=table.parquet", "--json"]
    command = [sys.executable, *torchrun, *BUILD_MODULE, *arguments]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=240).stdout
    assert output.count('"format"') == 1
    expected = build_relevance("corpus.jsonl", tokenizer_path)
    pd.testing.assert_frame_equal(load_relevance("table.parquet").tokens, expected.tokens, check_exact=True)


def test_show_lists_both_extremes_and_histogram(run_build, relevance):
    run_build()
    overview = json.loads(relevance("show", "table.parquet", "--top", 3, "--json").stdout)
    rows = load_relevance("table.parquet").tokens
    scores = rows[rows["whole_word"] & (rows["count"] >= 5)]["relevance"]
    assert overview["most"][0]["relevance"] == scores.max()
    assert overview["least"][0]["relevance"] == scores.min()
    assert sum(rate_bin["share"] for rate_bin in overview["spread"]) == pytest.approx(1)
    output = relevance("show", "table.parquet", "--top", 3).stdout
    top_token = overview["most"][0]["token"]
    assert output.index(f"\n{top_token} ") < output.index("Least informative") < output.index("0.150-0.200")


@pytest.mark.slow
def test_show_prints_and_draws_sentence_matrix(run_build, relevance, monkeypatch):
    run_build()
    command = ["show", "table.parquet", SENTENCE, "--corpus", "corpus.jsonl"]
    content = json.loads(relevance(*command, "--json").stdout)
    result = relevance(*command, "--image", "figure.png")
    lines = result.stdout.splitlines()
    assert lines[0].split() == [row["token"] for row in content["tokens"]]
    printed_sums = [line.split()[-1] for line in lines[-len(content["pmi"]) :]]
    assert printed_sums == [f"{sum(row):.1f}" for row in content["pmi"]]
    assert "\x1b" not in result.stdout
    assert "not the corpus" not in result.stderr
    assert imread("figure.png").std() > 0.05
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLORTERM", "truecolor")
    monkeypatch.setenv("TERM", "xterm")
    assert "48;2;247;247;247m" in relevance(*command).stdout


def test_show_warns_of_different_corpus(run_build, relevance):
    run_build()
    write_json_lines(Path("other.jsonl"), [{"body": "Paris Rome"}])
    assert "not the corpus" in relevance("show", "table.parquet", "Paris", "--corpus", "other.jsonl").stderr
