from pathlib import Path

import pytest

from factlab.probes.autoprompt import probe_autoprompt
from support.builders import generate_documents, write_json_lines


@pytest.fixture
def quick_search():
    return {
        "iterations": 5,
        "candidates": 20,
        "batch_size": 6,
        "batches": 2,
        "progress": False,
        "device": "cpu",
    }


@pytest.fixture
def rows():
    """The rows of a custom task, which are also written to rows.jsonl."""
    texts = dict.fromkeys(generate_documents(0, 90, 7))
    rows = [{"text": text, "label": "long" if len(text) > 20 else "Short"} for text in texts]
    write_json_lines(Path("rows.jsonl"), rows)
    return rows


@pytest.fixture
def run_custom(rows, bert_directory, quick_search):
    """A function that searches on rows.jsonl."""

    def run(model=bert_directory, tokenizer=None, **options):
        template = None if "prompt" in options else "{text} [T] [T] [P] ."
        defaults = quick_search | {"data": "rows.jsonl", "template": template}
        return probe_autoprompt("custom", model, tokenizer, **defaults | options)

    return run
