"""Smoke tests for README.md and docs/.

Each page's commands and Python examples run on tiny stub models, with reduced step counts. The tests
check that the examples succeed and that links resolve. They do not compare printed scores.
"""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.stubs import create_stubs

REPOSITORY_ROOT = Path(__file__).parents[1]
README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_PAGES = sorted(REPOSITORY_ROOT.glob("docs/*.md"))
ALL_PAGES = [README_PATH, *DOCS_PAGES]

PACKAGE_BY_PROGRAM = {"probe": "probes", "pretrain": "trainer", "relevance": "relevance", "report": "reports"}
PROGRAM_BY_PACKAGE = {package: program for program, package in PACKAGE_BY_PROGRAM.items()}
SKIPPED_PROGRAMS = {"make", ".ci/run"}

# Options appended to each command that matches the pattern. The last value of an option takes precedence.
OPTION_OVERRIDES = {
    r"probe (lama(?!.*--language)|exposure|glue|squad|autoprompt (?!custom))": "--data=sample",
    r"pretrain (multitask|tokenizer)": "--data=sample",
    r"probe lama.*--language": "--data=mlama",
    r"probe lama.*uhn": "--variant=bias",  # The UHN filter requires the real bert-base-cased.
    r"probe (bear|pararel)": r"--data=\1",
    r"probe qa (popqa|nq-open|triviaqa)": r"--data=\1",
    r"probe qa": "--max-new-tokens=2",
    r"probe autoprompt": "--iterations=1 --candidates=2 --batches=1",
    r"probe autoprompt sst2 .*--out": "--label-words=negative=the --label-words=positive=of",
    r"probe autoprompt facts": "--lama-data=sample",
    r"probe (glue|squad)(?!.*--(eval-only|zero-shot|predictions))": "--steps=1 --limit=4 --length=64",
    r"pretrain (run|distil|multitask)(?!.*--epochs)": "--steps=2",
    r"pretrain (run|distil|multitask)": "--batch-size=4 --length=48",
    r"pretrain run.*--epochs": "--epochs=0.1",
    r"pretrain (run|multitask)(?!.*--from)": "--size=tiny",
    r"pretrain study": "--plan --data=sample",  # .ci/run runs the full smoke study.
}

# Substitutions applied to the source of every code block.
SOURCE_REPLACEMENTS = {
    "P27": "P30",
    "epochs=1,": "steps=2,",
    "steps=1000": "steps=2",
    "steps=100": "steps=2",
    "iterations=5": "iterations=1, candidates=2",
    "num_train_epochs=10": "max_steps=3",
    "study.run()": "None",
    '"gpt2", relations': '"gpt2", data="bear", relations',
}

# These commands require a completed study or the Hub's Wikipedia, so they run with --help appended.
PARSE_ONLY_PATTERN = r"report compare .*--runs runs-|pretrain study --preset paper"

# tests/trainer/test_multitask.py runs the block with this prefix and checks its report.
MULTITASK_STRATEGIES_PREFIX = "# 1."

# A block that starts with one of these is a file to add to the source tree. tests/test_extending.py runs it.
SOURCE_FILE_PREFIXES = ("# probes/", "# reports/")


def build_pretrain_commands(*arms):
    return [f"pretrain run {arm} --corpus texts/ --from bert-base-cased" for arm in arms]


# Commands that create the runs to which a page's examples refer.
SETUP_COMMANDS = {
    "lama.md": build_pretrain_commands("vw"),
    "finetuning.md": build_pretrain_commands("uu", "vw"),
    "reports.md": [
        *build_pretrain_commands("uu", "uw", "vu", "vw"),
        "probe lama --model uu --model uw --model vu --model vw",
    ],
}


def find_code_blocks(page):
    """Return `(language, source)` for each sh, console, python and toml block of `page`."""
    return re.findall(r"```(sh|console|python|toml)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_relative_links(page):
    """Return `(path, anchor)` for each relative link of `page`. Either string can be empty."""
    return re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))


def find_heading_anchors(page):
    """Return the GitHub-style anchors of the headings of `page`, ignoring comments in code blocks."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_command(line):
    """Run `line` in-process with `OPTION_OVERRIDES`, and assert that it succeeds and produces output."""
    line = re.sub(r"torchrun .* -m factlab\.(\w+)", lambda match: PROGRAM_BY_PACKAGE[match[1]], line)
    words = shlex.split(line, comments=True)
    if not words or words[0] in SKIPPED_PROGRAMS:
        return
    command = shlex.join(words)
    program, *arguments = words
    for pattern, options in OPTION_OVERRIDES.items():
        if match := re.match(pattern, command):
            arguments += match.expand(options).split()
    if re.match(PARSE_ONLY_PATTERN, command):
        arguments.append("--help")

    app = import_module(f"factlab.{PACKAGE_BY_PROGRAM[program]}.cli").app
    result = CliRunner().invoke(app, arguments)

    assert result.exit_code == 0, f"{command}\n{result.stderr}{result.exception!r}"
    assert result.stdout or result.stderr or "--out" in arguments, f"{command} produced no output"


def run_code_block(language, source, namespace):
    """Run one block in the working directory. A page's Python blocks share `namespace`."""
    for original, replacement in SOURCE_REPLACEMENTS.items():
        source = source.replace(original, replacement)
    if "--out tokenizer" in source:
        shutil.rmtree("tokenizer")  # `pretrain tokenizer` rejects a non-empty output directory.

    match language:
        case "python" if not source.startswith(SOURCE_FILE_PREFIXES):
            exec(source, namespace)
        case "toml":
            filename = source.split()[1] if source.startswith("#") else "study.toml"
            Path(filename).write_text(source, encoding="utf-8")
        case "console":
            for line in re.findall(r"^\$ (.*)", source, re.MULTILINE):
                run_command(line)
        case "sh" if not source.startswith(MULTITASK_STRATEGIES_PREFIX):
            for line in source.splitlines():
                run_command(line)


def get_page_id(page):
    return page.name


@pytest.fixture(scope="module")
def stub_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stubs")
    create_stubs(directory)
    return directory


@pytest.mark.parametrize("page", [page for page in ALL_PAGES if find_code_blocks(page)], ids=get_page_id)
@pytest.mark.slow
def test_examples_run_without_error(page, stub_directory):
    shutil.copytree(stub_directory, ".", dirs_exist_ok=True)
    for line in SETUP_COMMANDS.get(page.name, []):
        run_command(line)
    namespace = {}
    for language, source in find_code_blocks(page):
        run_code_block(language, source, namespace)


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for path, anchor in find_relative_links(page):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to the missing file {path}"
        if anchor:
            assert anchor in find_heading_anchors(target), f"{target.name} has no heading for #{anchor}"


def test_readme_links_to_every_page():
    linked_paths = {path for path, _ in find_relative_links(README_PATH)}
    assert [page.name for page in DOCS_PAGES if f"docs/{page.name}" not in linked_paths] == []
