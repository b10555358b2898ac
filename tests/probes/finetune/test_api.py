"""The signatures and arguments of the Python functions."""

import inspect

import numpy as np
import pytest

from factlab.core.errors import InputError
from factlab.probes.finetune import probe_finetuned, probe_glue, probe_squad


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (probe_glue, ["task", "model", "tokenizer"]),
        (probe_squad, ["version", "model", "tokenizer"]),
        (probe_finetuned, ["tasks", "models"]),
    ],
)
def test_signature_lists_positional_parameters_and_options(function, expected):
    parameters = inspect.signature(function).parameters
    assert [name for name, item in parameters.items() if item.kind is not item.KEYWORD_ONLY] == expected
    assert {"data", "epochs", "runs"} <= parameters.keys()


@pytest.mark.slow
def test_probe_finetuned_orders_results_by_task_and_seed(bert_directory):
    options = {"data": "sample", "limit": np.int64(2), "steps": 1, "progress": False}
    results = probe_finetuned(["RTE", "v1.1", "rte"], [bert_directory], seeds=np.array([1, 0, 1]), **options)
    assert [(result.probe, result.task, result.settings["seed"]) for result in results] == [
        ("glue", "rte", 1),
        ("glue", "rte", 0),
        ("squad", "v1", 1),
        ("squad", "v1", 0),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transfer": "other.tsv"}, "use probe_finetuned"),
        ({"keep_model": True}, "needs `runs`"),
        ({"seed": 2**32}, "seed must be"),
    ],
)
def test_probe_glue_rejects_invalid_options(bert_directory, options, message):
    with pytest.raises(InputError, match=message):
        probe_glue("rte", bert_directory, data="sample", **options)


def test_task_rejects_option_of_other_command(bert_directory):
    with pytest.raises(TypeError, match="stride"):
        probe_glue("rte", bert_directory, data="sample", stride=8)
    with pytest.raises(InputError, match="for probe squad"):
        probe_finetuned(["rte"], [bert_directory], data="sample", stride=8)
