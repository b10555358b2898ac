import json
import shutil

import pytest

from factlab.probes.autoprompt.data import SAMPLE_DIRECTORY as AUTOPROMPT
from factlab.probes.finetune.splits import SAMPLE_DIRECTORY as FINETUNE
from factlab.probes.lama import probe_lama
from factlab.probes.lama.data import SAMPLE_DIRECTORY as LAMA

SEARCH = "--iterations=1 --candidates=2 --batches=1"


@pytest.mark.parametrize(
    ("command", "subdirectory"),
    [
        ("lama", "LAMA"),
        ("glue rte --steps=1 --limit=4", "glue"),
        ("squad v1 --steps=1 --limit=2 --length=64", "squad"),
        (f"autoprompt sst2 {SEARCH} --label-words=negative=the --label-words=positive=of", "glue/SST-2"),
        (f"autoprompt facts {SEARCH}", "autoprompt-facts --lama-data=all/LAMA"),
    ],
)
def test_data_accepts_parent_directory_of_benchmarks(probe, bert_directory, command, subdirectory):
    for source, name in [
        (LAMA, "LAMA"),
        (FINETUNE, "glue"),
        (FINETUNE, "squad"),
        (AUTOPROMPT, "autoprompt-facts"),
    ]:
        shutil.copytree(source, f"all/{name}")
    shutil.copytree(AUTOPROMPT, "all/glue/SST-2", dirs_exist_ok=True)
    results = [
        probe(
            *command.split(),
            "--model",
            bert_directory,
            "--data",
            *data.split(),
            f"--runs=runs{len(data)}",
            "--json",
        )
        for data in ("all", f"all/{subdirectory}")
    ]
    assert [result.exit_code for result in results] == [0, 0], results[0].stderr
    first, second = (json.loads(result.stdout)["scores"] for result in results)
    assert first == second


def test_data_prefers_marker_files_to_subdirectory(bert_directory, data):
    expected = probe_lama(bert_directory, data=data).scores
    shutil.copytree(LAMA, data / "lama", ignore=shutil.ignore_patterns("TREx"))
    assert probe_lama(bert_directory, data=data).scores == expected
