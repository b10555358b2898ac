import pytest

from factlab.probes.choice import probe_facts
from factlab.reports import compare
from factlab.trainer import pretrain
from support.builders import generate_documents
from support.reports import write_facts

RUN_OPTIONS = {"runs": "runs", "name": "mine", "progress": False}


@pytest.mark.slow
def test_cost_table_has_column_per_facts_file(bert_directory):
    pretrain(
        "uu", generate_documents(0, 20, 20), start_from=bert_directory, steps=1, length=32, **RUN_OPTIONS
    )
    results = [
        probe_facts(write_facts(file_name, count), "mine", templates="[X] is in [Y] .", **RUN_OPTIONS)
        for file_name, count in [("a.csv", 4), ("b.csv", 7)]
    ]
    header, _, row = [line.split("|") for line in compare("mine", tables="cost").splitlines() if "|" in line]
    cells = dict(zip(map(str.strip, header), row, strict=True))
    expected = [result.scores["facts"]["p@1"] for result in results]
    assert [float(cells[f"{name}.csv P@1"]) for name in "ab"] == pytest.approx(expected, abs=6e-4)
