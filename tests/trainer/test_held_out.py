"""The held-out split of a pretraining run."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from factlab.core.training.corpus_reference import load_training_text
from factlab.trainer.config import PretrainConfig
from factlab.trainer.data.dataset import load_pretraining_dataset
from support.builders import generate_documents


def get_distinct_rows(sequences):
    return {tuple(row.tolist()) for row in sequences.add_special_tokens().split()}


def test_load_training_text_excludes_copies_of_held_out_sequences(train, bert_directory):
    texts = generate_documents(0, 40, 25) * 2
    run = train(text=texts, steps=10, length=32, held_out=10)
    tokenizer = AutoTokenizer.from_pretrained(bert_directory)
    recipe = PretrainConfig(length=32).resolve_recipe(None)
    with (
        load_pretraining_dataset(texts, tokenizer, recipe, 10, progress=False) as dataset,
        load_training_text(run.state, texts, tokenizer, progress=False) as training_text,
    ):
        assert len(dataset.held_out) == run.state.settings["held_out"] > 0
        assert not get_distinct_rows(training_text) & get_distinct_rows(dataset.held_out)


@pytest.mark.parametrize("is_parallel_corpus", [False, True])
def test_parallel_lines_are_not_held_out(train, corpus, is_parallel_corpus):
    Path("other.txt").write_text("Paris\n" * 120)
    run = train(parallel=f"other.txt,{corpus if is_parallel_corpus else 'other.txt'}", held_out=10)
    assert (run.summary["held_out_loss"] is None) == is_parallel_corpus
