"""Each input that decides a result changes its key and its resume key, and a report shows the new result."""

import json
import shutil
from pathlib import Path

import pytest

from factlab.core.runs import ResumeCache
from factlab.probes import finetune
from factlab.probes.autoprompt import probe_autoprompt
from factlab.probes.choice import probe_facts
from factlab.probes.finetune import probe_glue, training
from factlab.probes.lama import probe_lama
from factlab.probes.model_handle import ModelHandle
from factlab.reports import build_report
from support.builders import build_tiny_model, save_model

pytestmark = pytest.mark.slow

FACTS = "subject,object,aliases,template\n" + "".join(
    f"Thing {index},{name},,[X] is in [Y] .\n" for index, name in enumerate(["Paris", "Rome", "Oslo"] * 2)
)
PROBES = {
    "facts": lambda **options: probe_facts("facts.csv", "model", options="options.txt", **options),
    "lama": lambda **options: probe_lama("model", data="lama", relations="P19,ConceptNet", **options),
    "bias": lambda **options: probe_lama("model", data="lama", relations="P19", variant="bias", **options),
    "autoprompt": lambda **options: probe_autoprompt("sst2", "model", data="SST-2", iterations=0, **options),
    "glue": lambda **options: probe_glue("sst2", "model", data="SST-2", steps=1, **options),
}
MODEL_EDITS = [
    ("model/tokenizer_config.json", '"do_lower_case": false', '"do_lower_case": true'),
    ("model/tokenizer_config.json", '"model_max_length": 64', '"model_max_length": 40'),
    ("model/config.json", '"attention_probs_dropout_prob": 0.1', '"attention_probs_dropout_prob": 0.2'),
]
LAMA_EDITS = [
    ("lama/relations.jsonl", "was born in", "comes from"),
    ("lama/TREx/P19.jsonl", '"sub_label": "', '"sub_label": "Old '),
    ("lama/common_vocab_cased.txt", "\nbird\n", "\n"),
]
TASK_EDITS = [("SST-2/train.tsv", " the ", " a "), ("SST-2/dev.tsv", " the ", " a ")]
EDITS = {
    "facts": [
        ("facts.csv", "Thing 0", "Item 0"),
        ("facts.csv", "1,Rome", "1,Oslo"),
        ("facts.csv", "Paris,,", "Paris,Lyon,"),
        ("facts.csv", "is in", "was in"),
        ("options.txt", "Lima", "Cairo"),
    ],
    "lama": [*LAMA_EDITS, ("lama/ConceptNet/test.jsonl", '{"pred": "IsA"', '{"uuid": "1", "pred": "IsA"')],
    "bias": LAMA_EDITS,
    "autoprompt": TASK_EDITS,
    "glue": TASK_EDITS,
}


@pytest.fixture(autouse=True)
def _write_inputs(data):
    model, tokenizer = build_tiny_model()
    path = save_model(Path("model"), model, tokenizer) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": 64}))
    Path("facts.csv").write_text(FACTS)
    Path("options.txt").write_text("Paris\nRome\nOslo\nLima\n")
    shutil.copytree(Path(finetune.__file__).parent / "sample/SST-2", "SST-2")


@pytest.fixture
def run_probe(monkeypatch):
    """Return a function that gives a result's key. Resume caches are kept, as after a late interruption."""
    monkeypatch.setattr(ResumeCache, "discard", lambda _: None)
    return lambda name, **options: (
        PROBES[name](**{"runs": "runs", "name": "model", "precision": "fp32"} | options).key
    )


def assert_distinct_keys(name, keys):
    assert len(set(keys)) == len(keys)
    if name != "glue":  # its checkpoints serve any dev set
        assert len(list(Path("runs/model/unfinished").iterdir())) == len(keys)


@pytest.mark.parametrize("name", PROBES)
def test_edited_input_changes_keys_and_reported_result(run_probe, name):
    keys = [run_probe(name)]
    for file, old, new in EDITS[name] + MODEL_EDITS:
        text = Path(file).read_text(encoding="utf-8")
        assert old in text
        Path(file).write_text(text.replace(old, new), encoding="utf-8")
        keys.append(run_probe(name))
        report = str(build_report("model"))
        assert [key for key in keys if key in report] == keys[-1:], file
    assert run_probe(name) == keys[-1]
    assert_distinct_keys(name, keys)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "facts",
            [
                {"scoring": "masks"},
                {"templates": "[X] has [Y]"},
                {"columns": {"subject": "template"}, "templates": "[X] has [Y]"},
            ],
        ),
        ("lama", [{"protocol": "paper"}, {"vocab": "full"}]),
        ("bias", [{"vocab": "full"}]),
        ("autoprompt", [{"seed": 1}, {"template": "{sentence} [T] [P]"}, {"batch_size": 3}]),
        ("glue", [{"seed": 1}, {"learning_rate": 0.1}, {"train_limit": 5}]),
    ],
)
def test_changed_option_gives_new_keys(run_probe, name, changes):
    changes = [{}, {"limit": 3}, {"precision": "bf16"}, *changes]
    assert_distinct_keys(name, [run_probe(name, **change) for change in changes])


def test_other_weights_do_not_resume_partial_work(run_probe):
    key = run_probe("facts")
    shutil.rmtree("runs/model/results")
    build_tiny_model(seed=1)[0].save_pretrained("model")
    assert run_probe("facts") == key  # the run pins the weights
    assert len(list(Path("runs/model/unfinished").iterdir())) == 2


def test_finetuning_stored_without_model_hash_is_not_trained_again(run_probe, monkeypatch):
    with monkeypatch.context() as patch:  # the settings of version 0.5.0
        patch.setattr(ModelHandle, "describe_setup", lambda _, precision: {"precision": precision})
        stored_key = run_probe("glue", keep_model=True)
    monkeypatch.delattr(training, "train")
    assert run_probe("glue") == stored_key
    shutil.rmtree("runs/model/results")
    assert run_probe("glue") != stored_key  # scored from the kept model
