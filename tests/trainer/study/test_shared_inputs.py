from pathlib import Path

from factlab.core.corpus import Corpus
from factlab.trainer.study.shared_inputs import write_document_sample


def test_document_sample_is_independent_of_order(tmp_path):
    lines = [f"Document {number}" for number in range(100)]
    for name, ordered_lines in [("forward", lines), ("reversed", lines[::-1])]:
        Path(f"{name}.txt").write_text("\n".join(ordered_lines))
        write_document_sample(Corpus(f"{name}.txt"), 10, tmp_path / name, progress=False)
    assert (tmp_path / "forward").read_text() == (tmp_path / "reversed").read_text()
