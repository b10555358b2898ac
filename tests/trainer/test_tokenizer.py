import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from factlab.relevance import build_relevance
from factlab.trainer.tokenizer import train_tokenizer
from support.builders import generate_documents

TEXTS = [*generate_documents(0, 200), *["Zürich Florence Prague [MASK]"] * 200]


@pytest.fixture
def run_tokenizer_command(pretrain):
    Path("corpus.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return lambda *arguments: pretrain("tokenizer", "corpus.txt", "--out", "output/tokenizer", *arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_tokens"), [([], ["zurich", "prague"]), (["--cased"], ["Zürich", "Prague"])]
)
def test_tokenizer_loads_with_auto_tokenizer(run_tokenizer_command, arguments, expected_tokens):
    assert run_tokenizer_command("--vocab-size", 200, *arguments).exit_code == 0
    tokenizer = AutoTokenizer.from_pretrained("output/tokenizer")
    assert len(tokenizer) == 200
    tokens = tokenizer.convert_ids_to_tokens(tokenizer("Zürich Prague [MASK]")["input_ids"])
    assert tokens == ["[CLS]", *expected_tokens, "[MASK]", "[SEP]"]
    assert sorted(tokenizer.added_tokens_decoder) == [0, 1, 2, 3, 4]
    assert tokenizer.unk_token not in tokenizer.tokenize("hcirür 漢")
    assert len(build_relevance("corpus.txt", "output/tokenizer", ceiling=5).tokens) == 200


def test_train_tokenizer_is_deterministic():
    first, *others = (
        train_tokenizer(iter(texts), vocab_size=180).get_vocab() for texts in (TEXTS, TEXTS, TEXTS[::-1])
    )
    assert others == [first, first]


def test_train_tokenizer_keeps_all_characters_of_large_script():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 400)))
    assert train_tokenizer([text], vocab_size=1000).tokenize(text) == list(text)


def test_tokenizer_command_counts_single_token_answers(run_tokenizer_command, data):
    for path in data.glob("TREx/*"):
        if path.name != "P19.jsonl":
            path.unlink()
    result = run_tokenizer_command("--data", data, "--json")
    vocabulary = AutoTokenizer.from_pretrained("output/tokenizer").get_vocab()
    lines = (data / "TREx/P19.jsonl").read_text(encoding="utf-8").splitlines()
    single_token_count = sum(json.loads(line)["obj_label"].lower() in vocabulary for line in lines)
    assert 2 <= single_token_count < 20
    assert json.loads(result.stdout)["lama"]["TREx"] == {
        "facts": 20,
        "whole_facts": single_token_count,
        "answers": 20,
        "whole_answers": single_token_count,
    }
    assert "the vocabulary stops there" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vocab-size", 5], "--vocab-size must be"),
        (["--data", "nowhere"], "nowhere"),
        (["--smoothing", 2], "--smoothing must be"),
        (["--smoothing", 0.5], "corpora with languages"),
    ],
)
def test_tokenizer_command_with_invalid_option_writes_nothing(run_tokenizer_command, arguments, message):
    result = run_tokenizer_command(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("output").exists()


def test_tokenizer_command_rejects_nonempty_output_directory(run_tokenizer_command):
    run_tokenizer_command()
    result = run_tokenizer_command()
    assert result.exit_code == 2
    assert "is not empty" in result.stderr
