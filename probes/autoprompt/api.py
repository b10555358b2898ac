"""`probe autoprompt` and `probe apply` as Python functions."""

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

lazy import pandas as pd

from ...core.config import Flag, expand_arguments
from ...core.distributed import get_distributed_context
from ...core.errors import InputError
from ...core.io.hashing import hash_json
from ...core.io.tables import read_table
from ...core.models.source import ModelSource
from ...core.options import SEED_RANGE
from ...core.records import LazyDataFrame, Result
from ...core.tokenization.trigger_templates import Fields
from ..agreement import check_same_models
from ..config import MultiModelArguments, SeedsOption, SingleModelArguments
from ..facts.templates import write_templates
from ..model_handle import ModelHandle
from ..runner import run_probe, run_single_probe
from .config import ApplyPromptConfig, AutoPromptConfig
from .probe import AutoPromptProbe
from .prompts import load_prompt
lazy from .classification import predict_classes
lazy from .frozen_model import FrozenModel


@dataclass(frozen=True)
class _SingleSearchArguments(SingleModelArguments, AutoPromptConfig):
    _: KW_ONLY
    seed: Annotated[int, Flag("The seed of the search."), SEED_RANGE] = 0


@dataclass(frozen=True)
class _MultiSearchArguments(MultiModelArguments, AutoPromptConfig):
    _: KW_ONLY
    seeds: SeedsOption = (0,)


@expand_arguments(_SingleSearchArguments)
def probe_autoprompt(arguments: _SingleSearchArguments) -> Result:
    """Search for a prompt with one model and one seed, and return its scores on the test set.

    `model` is a Hub id, a directory, a run's name, or a model in memory with its `tokenizer`. A model in
    memory is not modified. `label_words` and `manual_words` map each class to its words.
    """
    return run_single_probe(AutoPromptProbe(arguments, [arguments.seed]), arguments)


@expand_arguments(_MultiSearchArguments)
def probe_autoprompt_each(arguments: _MultiSearchArguments) -> list[Result]:
    """Return a result of `probe_autoprompt` for each model and seed, ordered by model and then by seed."""
    return run_probe(AutoPromptProbe(arguments, arguments.seeds), arguments)


def save_prompt(result: Result, path: str | Path) -> None:
    """Write the file that `load_prompt` reads, or for `facts` a templates file for `probe lama`."""
    if result.task == "facts":
        write_templates(Path(path).expanduser(), result.provenance["templates"])
    else:
        load_prompt(result).save(path)


@expand_arguments(ApplyPromptConfig)
def apply_prompt(config: ApplyPromptConfig) -> LazyDataFrame:
    """Classify `texts`: a table, a list of texts, or a list of mappings from the template's columns to texts.

    Each row of the result has the template's columns, `prediction`, a dictionary of `probabilities`, and
    `cut`, which is whether its text was truncated. A row from a table also has its `line`.
    """
    return classify_texts(config)


def classify_texts(config: ApplyPromptConfig) -> LazyDataFrame:
    """Return the result of `apply_prompt`."""
    prompt = load_prompt(config.prompt)
    columns = prompt.pattern.columns
    rows, line_numbers = _read_rows(config, columns)
    distributed = get_distributed_context()
    if distributed.world_size > 1:
        hashes = {"the hash of the prompt": prompt.to_dict(), "the hash of the texts": rows}
        distributed.check_same_values({name: hash_json(value) for name, value in hashes.items()}, "inputs")
    model = _load_model(config)

    predictions = predict_classes(model, prompt.adapt_to_tokenizer(model.tokenizer), rows)
    predictions["probabilities"] = [
        dict(zip(prompt.label_words, probabilities.tolist(), strict=True))
        for probabilities in predictions["probabilities"]
    ]
    if line_numbers:
        predictions["line"] = line_numbers
    # An input column may have the name of an output column.
    new_names = {name: f"{name}_column" for name in predictions}
    return pd.DataFrame(rows, columns=columns).rename(columns=new_names).join(predictions)


def _read_rows(config: ApplyPromptConfig, columns: list[str]) -> tuple[list[Fields], list[int]]:
    """Return the rows of `config.texts`, and their line numbers if it is a table."""
    texts = config.texts
    rows: list[Fields]
    if isinstance(texts, str | Path) or hasattr(texts, "columns") or hasattr(texts, "features"):
        table = read_table(texts, columns, config)
        rows = [row.values for row in table.rows]
        line_numbers = [row.line for row in table.rows]
    else:
        rows = [{columns[0]: text} if isinstance(text, str) else dict(text) for text in texts]
        line_numbers = []
    if not all(isinstance(row.get(column), str) for row in rows for column in columns):
        raise InputError(f"Each row needs a text for {' and '.join(columns)}.")
    return rows, line_numbers


def _load_model(config: ApplyPromptConfig) -> FrozenModel:
    (spec,) = SingleModelArguments(config.model, config.tokenizer).to_multi_model().models
    source = ModelSource.find(spec, config.runs_directory)
    handle = ModelHandle.prepare(source, source.default_name, replace(config, runs=None), keep_model=True)
    check_same_models([handle], get_distributed_context())
    return FrozenModel(handle, config.precision)
