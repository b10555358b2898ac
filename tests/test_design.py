"""Rules for the structure of the package."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.version import Version

import factlab

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
ALLOWED_IMPORTS = {
    "core": set(),
    "probes": {"core"},
    "relevance": {"core"},
    "reports": {"core"},
    "trainer": {"core", "probes", "relevance", "reports"},
}
SOURCE_PATHS = {
    ".".join(["factlab", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for package in ALLOWED_IMPORTS
    for path in (ROOT / package).rglob("*.py")
}


@cache
def list_nodes(module):
    return list(ast.walk(ast.parse(SOURCE_PATHS[module].read_text(encoding="utf-8"))))


def find_imports(module):
    """Return the factlab modules that `module` imports, lazily or inside functions too."""
    package = module if SOURCE_PATHS[module].name == "__init__.py" else module.rpartition(".")[0]
    imports = set()
    for node in list_nodes(module):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            submodules = [f"{base}.{alias.name}" for alias in node.names]
            imports |= {name if name in SOURCE_PATHS else base for name in submodules}
    return imports & SOURCE_PATHS.keys()


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_point_toward_core(package):
    modules = [module for module in SOURCE_PATHS if module.split(".")[1] == package]
    imported_packages = {name.split(".")[1] for module in modules for name in find_imports(module)}
    assert imported_packages - {package} == ALLOWED_IMPORTS[package]


def test_imports_have_no_cycle():
    graph = {module: find_imports(module) for module in SOURCE_PATHS}
    assert set(TopologicalSorter(graph).static_order()) == SOURCE_PATHS.keys()


def test_class_names_are_unique():
    counts = Counter(
        node.name for module in SOURCE_PATHS for node in list_nodes(module) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_pyproject_lists_every_package():
    packages = {module for module, path in SOURCE_PATHS.items() if path.name == "__init__.py"}
    assert set(PYPROJECT["tool"]["setuptools"]["packages"]) == {"factlab", *packages}


def test_pyproject_lists_every_data_file():
    listed_paths = {
        path
        for package, patterns in PYPROJECT["tool"]["setuptools"]["package-data"].items()
        if package != "*"
        for pattern in patterns
        for path in SOURCE_PATHS[package].parent.glob(pattern)
    }
    suffixes = {".csv", ".html", ".json", ".jsonl", ".toml", ".tsv", ".txt"}
    paths = {path for package in ALLOWED_IMPORTS for path in (ROOT / package).rglob("*")}
    assert {path for path in paths if path.suffix in suffixes} - listed_paths == set()


def test_public_functions_have_explicit_parameters():
    functions = [value for name in factlab.__all__ if inspect.isfunction(value := getattr(factlab, name))]
    assert {"probe_lama", "pretrain", "build_report"} < {function.__name__ for function in functions}
    for function in [*functions, factlab.Study]:
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        assert inspect.Parameter.VAR_KEYWORD not in kinds, function


@pytest.mark.parametrize("package", ["probes", "relevance", "reports", "trainer"])
def test_every_command_has_example(package):
    commands = import_module(f"factlab.{package}.cli").app.registered_commands
    assert [command.name for command in commands if "Example: " not in command.help] == []


@pytest.mark.parametrize(
    ("package", "command"),
    [("trainer", "multitask"), ("probes", "glue"), ("relevance", "build"), ("reports", "compare")],
)
def test_help_imports_no_heavy_library(package, command):
    script = f"""
import sys
from factlab.{package}.cli import app
app(["{command}", "--help"], standalone_mode=False)
print(sorted({{"torch", "transformers", "numba", "pandas", "matplotlib"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Example: " in output
    assert output.endswith("[]\n")


def test_lower_bounds_equal_pinned_versions():
    pins = dict(re.findall(r"(.+)==(.+)", (ROOT / "constraints.txt").read_text(encoding="utf-8")))
    bounds = [re.match(r"(.+)>=([\d.]+)", line).groups() for line in PYPROJECT["project"]["dependencies"]]
    assert [name for name, version in bounds if Version(version) != Version(pins[name])] == []
