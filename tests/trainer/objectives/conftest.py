import pytest

from benchmarks.batch_replay import replay_batches
from support.builders import build_tokenizer, generate_sentences

DEFAULT_OPTIONS = {"size": "tiny", "batch_size": 7, "length": 32, "held_out": 0, "dropout": 0.0}


@pytest.fixture
def replay_first_step():
    """Return a function that returns a small run's `BatchReplay`, and its first step's text and batch."""

    def replay_step(objective, arm="uu", tokenizer=None, texts=None, **options):
        corpus, tokenizer = texts or generate_sentences(0), tokenizer or build_tokenizer("cased")
        with replay_batches(arm, corpus, tokenizer, objective, **DEFAULT_OPTIONS | options) as replay:
            return replay, replay.build_text(0), replay.build_batch(0)

    return replay_step
