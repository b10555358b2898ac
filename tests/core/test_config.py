import inspect
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
from annotated_types import Ge, Interval
from typer.testing import CliRunner

from factlab.core.cli import create_app
from factlab.core.commands import add_command
from factlab.core.config import Config, Flag, expand_arguments, format_flags
from factlab.core.errors import InputError


@dataclass(frozen=True)
class SearchConfig(Config):
    help_group = "Search"

    query: Annotated[str, Flag("What to find.", "QUERY", positional=True)]
    _: KW_ONLY
    rate: Annotated[float, Flag("A fraction.", "X"), Interval(gt=0, le=1)] = 0.5
    seeds: Annotated[Sequence[int], Flag("Repeatable.", "S", name="--seed"), Ge(0)] = (0,)
    mode: Annotated[Literal["fast", "exact"], Flag("How to search.")] = "fast"
    cache: Annotated[bool, Flag("Reuse results.", group="Output")] = True
    progress: bool = True


@expand_arguments(SearchConfig)
def run_search(config: SearchConfig) -> dict:
    """Return the options."""
    return asdict(config)


def print_config(config: SearchConfig) -> None:
    """Print the options."""
    print(json.dumps(asdict(config)))


def invoke_search(*arguments):
    app = create_app("")
    add_command(app, "search", print_config)
    return CliRunner().invoke(app, ["search", *arguments], catch_exceptions=False)


def test_command_and_function_build_equal_configs():
    assert json.loads(invoke_search("a").stdout) == json.loads(json.dumps(run_search("a")))
    flags = format_flags({"rate": 0.25, "seed": [1, 2], "mode": "exact", "no_cache": True})
    expected = run_search("a", rate=0.25, seeds=[1, 2], mode="exact", cache=False)
    assert json.loads(invoke_search("a", *flags).stdout) == expected


@pytest.mark.parametrize(
    ("keywords", "flag", "message"),
    [
        ({"rate": 0.0}, "--rate=0", "--rate must be above 0 and at most 1, not 0.0."),
        ({"rate": float("nan")}, "--rate=nan", "--rate must be a finite number, not nan."),
        ({"seeds": [-1]}, "--seed=-1", "--seed must be at least 0, not -1."),
    ],
)
def test_command_and_function_reject_out_of_bounds_values(keywords, flag, message):
    with pytest.raises(InputError, match=message):
        run_search("a", **keywords)
    result = invoke_search("a", flag)
    assert (result.exit_code, result.stderr) == (2, f"Error: {message}\n")


def test_config_suggests_nearest_choice():
    with pytest.raises(InputError, match="Did you mean exact"):
        SearchConfig("a", mode="exakt")


def test_config_converts_numpy_values():
    config = SearchConfig("a", rate=np.float32(0.5), seeds=list(np.arange(2)))
    assert [type(value) for value in (config.rate, *config.seeds)] == [float, int, int]


def test_function_signature_lists_fields():
    parameters = inspect.signature(run_search).parameters
    assert list(parameters) == ["query", "rate", "seeds", "mode", "cache", "progress"]
    assert (parameters["rate"].annotation, parameters["rate"].default) == (float, 0.5)
    assert "rate: A fraction." in run_search.__doc__


def test_help_groups_flags_and_omits_python_only_fields():
    lines = invoke_search("--help").stdout.splitlines()
    assert [line for line in lines if line.endswith(":")] == ["Arguments:", "Search:", "Output:", "General:"]
    assert not [line for line in lines if "--progress" in line]


@pytest.mark.parametrize(
    "keywords",
    [
        {"cache": "false"},
        {"mode": None},
        {"rate": None},
        {"rate": [1]},
        {"rate": True},
        {"seeds": [1.5]},
        {"seeds": "1"},
    ],
    ids=str,
)
def test_config_rejects_wrong_type(keywords):
    with pytest.raises(InputError, match=r"must be|is one of"):
        run_search("a", **keywords)


def test_config_accepts_scalar_and_integral_float_for_integers():
    assert [SearchConfig("a", seeds=seeds).seeds for seeds in (3, [3.0])] == [[3], [3]]


def test_unknown_keyword_names_public_function():
    with pytest.raises(TypeError, match=r"run_search\(\): .*'rates'"):
        run_search("a", rates=1)


def test_config_without_dataclass_decorator_is_refused():
    class DeepSearchConfig(SearchConfig):
        depth: int = 1

    with pytest.raises(TypeError, match="needs @dataclass"):
        DeepSearchConfig("a")
