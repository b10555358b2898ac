"""Invalid options of `pretrain run`."""

from pathlib import Path

import pytest
from transformers import BertTokenizer

from factlab.relevance import build_relevance
from support.builders import build_tokenizer


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epochs=1"], "not both"),
        (["--size=tiny"], "not both"),
        (["--batch-size=0"], "--batch-size must"),
        (["--batch-size=100000000"], "at most"),
        (["--learning-rate=nan"], "--learning-rate"),
        (["--warmup=1.5"], "--warmup"),
        (["--warmup=7"], "longer than the run"),
        (["--length=2"], "3 to 64"),
        (["--length=65"], "3 to 64"),
        (["--held-out=100000"], "leaves none"),
        (["--name=../up"], "cannot name a run"),
        (["--relevance=missing.parquet"], "no file"),
        (["--relevance=uncased.parquet"], "another vocabulary"),
        (["--relevance=lowercasing.parquet"], "splits text differently"),
        (["--tokenizer=uncased"], "not the tokenizer of"),
        (["--data=sample"], "--lama-every"),
        (["--lama-every=2", "--data=missing"], "missing"),
        (["--compile"], "CUDA"),
    ],
)
def test_invalid_option_exits_2_without_model(pretrain, arguments, corpus, flags, message):
    tokenizers = {
        "uncased": build_tokenizer("uncased"),
        "lowercasing": BertTokenizer(vocab=build_tokenizer("cased").get_vocab(), do_lower_case=True),
    }
    for name, tokenizer in tokenizers.items():
        if name in flags[0]:
            tokenizer.save_pretrained(name)
            build_relevance(corpus, tokenizer, ceiling=5, progress=False).save(f"{name}.parquet")
    result = pretrain("run", "vw", *arguments, *flags)
    assert result.exit_code == 2
    assert message in result.stderr.splitlines()[-1]
    assert not Path("runs/vw/model").exists()
