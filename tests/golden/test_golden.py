"""Pins what users store or script against: result keys, settings, scores, checkpoints, flags and report CSV.

After an intended change, rewrite the files in `expected/` with FACTLAB_UPDATE_GOLDEN=1 and review their diff.
"""

import csv
import io
import json
import os
import re
import shlex
import shutil
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import pytest
import typer
from pyarrow import parquet
from typer.testing import CliRunner

GOLDEN_DIRECTORY = Path(__file__).parent
PACKAGES = {"probe": "probes", "pretrain": "trainer", "relevance": "relevance", "report": "reports"}
RUNTIME = "--device cpu --precision fp32"
TRAINING = f"--steps 3 --batch-size 4 --length 32 {RUNTIME}"
CORPUS = "--corpus corpus.txt"
FROM_SCRATCH = f"{CORPUS} --tokenizer bert --size tiny {TRAINING}"
SEARCH = f"--iterations 1 --candidates 2 --batches 1 {RUNTIME}"
FINETUNING = f"--data sample --steps 2 --limit 8 --length 64 {RUNTIME}"
BUILD_TABLE = "relevance build corpus.txt --tokenizer bert --out relevance.parquet --ceiling 5"
BOTH_MODELS = "--model bert --model other"

SCENARIOS = {
    "lama": [
        BUILD_TABLE,
        f"probe lama {BOTH_MODELS} --data sample --relations P19,P36,Squad,ConceptNet {RUNTIME}",
        f"probe lama {BOTH_MODELS} --data sample --relations P19 --protocol paper --limit 5 {RUNTIME}",
        f"probe lama --model bert --data sample --relations P19 --tilt relevance.parquet {RUNTIME}",
        f"probe lama {BOTH_MODELS} --data sample --relations P19 --variant bias {RUNTIME}",
        f"probe exposure --model bert --data sample --relations P19,P36 {CORPUS}",
        "report compare bert other --format csv --relevance relevance.parquet",
    ],
    "ranking": [
        f"probe facts facts.csv {BOTH_MODELS} {RUNTIME}",
        f"probe facts facts.csv --model bert --template '[Y] has [X] .' --scoring masks --limit 4 {RUNTIME}",
        f"probe bear {BOTH_MODELS} --data bear {RUNTIME}",
        f"probe pararel {BOTH_MODELS} --data pararel {RUNTIME}",
        f"probe lama {BOTH_MODELS} --language de --data mlama {RUNTIME}",
        "report compare bert other --format csv --pairs",
    ],
    "autoprompt": [
        f"probe autoprompt sst2 {BOTH_MODELS} --data sample {SEARCH}",
        f"probe autoprompt nli2 --model bert --data sample --limit 6 --seed 1 {SEARCH}",
        f"probe autoprompt facts --model bert --data sample --lama-data sample {SEARCH}",
        f"probe autoprompt custom --model bert --data reviews.csv --template '{{text}} [T] [P] .' {SEARCH}",
        "report compare bert other --format csv",
    ],
    "finetune": [
        f"probe glue mrpc stsb {BOTH_MODELS} {FINETUNING}",
        f"probe squad v2 {BOTH_MODELS} {FINETUNING}",
        f"probe glue sst2 --model bert --data sample --zero-shot --label-words Rome,Paris {RUNTIME}",
        "report compare bert other --format csv",
    ],
    "pretrain": [
        f"pretrain run vw {CORPUS} --from bert {TRAINING} --save-every 2 --keep-checkpoints",
        f"pretrain run uu19 {CORPUS} --from bert {TRAINING} --masking span --seed 1",
        *(
            f"pretrain run uw --objective {objective} {FROM_SCRATCH}"
            for objective in ("mlm+sop", "mlm+sbo", "electra", "t5", "bart", "xlnet", "causal")
        ),
        f"pretrain distil uu --teacher bert {CORPUS} {TRAINING}",
        f"pretrain multitask rte stsb --from bert --data sample --limit 8 {CORPUS} {TRAINING}",
        f"pretrain shrink --from bert --layers 1 --keep-units 0.5 {CORPUS} --sequences 4 {RUNTIME}",
    ],
    "study": ["pretrain study --config study.toml --arm uu --arm vw --precision fp32 --device cpu"],
}


def get_app(program):
    return import_module(f"factlab.{PACKAGES[program]}.cli").app


def run_command(command):
    program, *arguments = shlex.split(command)
    result = CliRunner().invoke(get_app(program), arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{command}\n{result.stderr}"
    return result.stdout


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8").replace(str(Path.cwd()), "."))


def describe_result(path):
    record = read_json(path)
    schema = parquet.read_schema(path.with_suffix(".parquet"))
    return {
        **{key: record[key] for key in ("format", "probe", "task", "run", "settings")},
        "is_partial": bool(record["partial"]),
        "provenance": sorted(record["provenance"]),
        "command": record["provenance"].get("command"),
        "timing": sorted(record["timing"]),
        "scores": {
            key: {name: value for name, value in entry.items() if name not in ("partial", "skipped")}
            for key, entry in record["scores"].items()
            if "/" not in key
        },
        "score_keys": list(record["scores"]),
        "columns": schema.names,
    }


def describe_training_state(path):
    state = read_json(path)
    latest = state["progress"]["latest"]
    return {
        "keys": sorted(state),
        "settings": state["settings"],
        "about": sorted(state["about"]),
        "progress": sorted(state["progress"]),
        "losses": {name: value for name, value in latest.items() if name.endswith("loss")},
        "files": sorted(file.relative_to(path.parent).as_posix() for file in path.parent.rglob("*.*")),
    }


def describe_stored_files():
    describers = {
        "results/*.json": describe_result,
        "training.json": describe_training_state,
        "shrinking.json": lambda path: sorted(read_json(path)),
        "design.json": read_json,
        "ledger.json": lambda path: {
            name: step["settings"] for name, step in read_json(path)["steps"].items()
        },
    }
    return {
        path.as_posix(): describe(path)
        for pattern, describe in describers.items()
        for path in sorted(Path("runs").rglob(pattern))
    }


def parse_report(text):
    def parse_cell(cell):
        try:
            return round(float(cell), 6)
        except ValueError:
            return cell

    return [list(map(parse_cell, row)) for row in csv.reader(io.StringIO(text))]


def assert_close(actual, expected, location):
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), location
        for key, value in expected.items():
            assert_close(actual[key], value, f"{location}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_close(actual[index], value, f"{location}/{index}")
    elif isinstance(expected, float):
        # Other CPUs round differently, and may swap two close ranks.
        assert actual == pytest.approx(expected, rel=2e-3, abs=0 if "/settings/" in location else 1e-3), (
            location
        )
    else:
        assert actual == expected, location


def assert_golden(name, actual):
    path = GOLDEN_DIRECTORY / "expected" / f"{name}.json"
    if os.environ.get("FACTLAB_UPDATE_GOLDEN"):
        entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in actual.items())
        path.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
    assert_close(actual, json.loads(path.read_text(encoding="utf-8")), name)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_stored_files_match_golden(scenario):
    with chdir(shutil.copytree(GOLDEN_DIRECTORY / "inputs", "inputs")):
        *_, last_output = map(run_command, SCENARIOS[scenario])
        actual = describe_stored_files()
    if SCENARIOS[scenario][-1].startswith("report"):
        actual |= {f"report row {index}": row for index, row in enumerate(parse_report(last_output))}
    assert_golden(scenario, actual)


def describe_parameter(parameter):
    """Return a flag's spellings and the type of its value."""
    is_option = parameter.param_type_name == "option"
    value_type = str(parameter.type_descriptor.annotation).replace("pathlib.Path", "str")
    return " ".join(
        [
            "/".join([*parameter.opts, *parameter.secondary_opts]) if is_option else "ARGUMENT",
            re.sub(r"<class |typing\.|['>]", "", value_type),
            *["required"] * parameter.required,
        ]
    )


def test_flags_match_golden():
    actual = {
        f"{program} {name}": sorted(map(describe_parameter, command.params))
        for program in PACKAGES
        for name, command in typer.main.get_command(get_app(program)).commands.items()
    }
    assert_golden("flags", actual)
