"""The keys of a study's TOML file, which are the fields of the commands' config classes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from types import GenericAlias
from typing import Any, Literal, NamedTuple

from ...core.config import DEFAULT_GROUP, Config, OptionSpec, get_option_specs, split_union
from ...probes.autoprompt.config import AutoPromptConfig
from ...probes.finetune.config import GlueConfig, GlueName, SquadConfig, SquadName
from ...probes.lama.config import LamaConfig, ProtocolName
from ..config import PretrainConfig
from .config import StudyConfig

SWEEP_TABLE = "vary"


class CommandTable(NamedTuple):
    """A table that holds the options of a command.

    Attributes:
        task_type: The `Literal` of the values of its key `tasks`, or None if it has no such key.
    """

    config_class: type[Config]
    task_type: Any = None


COMMAND_TABLES = {
    "pretrain": CommandTable(PretrainConfig),
    "lama": CommandTable(LamaConfig, ProtocolName),
    "autoprompt": CommandTable(AutoPromptConfig, Literal["sst2", "nli3", "nli2"]),
    "glue": CommandTable(GlueConfig, GlueName),
    "squad": CommandTable(SquadConfig, SquadName),
}

_SWEEP_KEYS = ("objective", "masking", "mask_rate", "span_length", "noise", "size", "architecture")
# The options that the study sets for each stage.
_RESERVED_KEYS = {
    "runs",
    "name",
    "seed",
    "device",
    "precision",
    "progress",
    "data",
    "task",
    "protocol",
    "tilt",
}
# The options of modes that a study does not run.
_UNSUPPORTED_KEYS = {
    *("variant", "variant_data", "prompt"),
    *("eval_only", "labels", "zero_shot", "label_words", "transfer"),
    *("tasks", "leave_out", "task_data", "task_limit", "parallel", "sampling", "corpus_share"),
}


def get_top_level_specs() -> dict[str, OptionSpec]:
    specs = _index_specs(StudyConfig)
    del specs["progress"]
    return specs


def get_table_specs(table_name: str) -> Mapping[str, OptionSpec]:
    """Return the specs by key of a table. In `[vary]`, a spec describes each of the key's values."""
    if table_name == SWEEP_TABLE:
        pretrain_specs = _index_specs(PretrainConfig)
        return {key: _disallow_none(pretrain_specs[key]) for key in _SWEEP_KEYS}
    table = COMMAND_TABLES[table_name]
    excluded_keys = _RESERVED_KEYS | _UNSUPPORTED_KEYS
    specs = {key: spec for key, spec in _index_specs(table.config_class).items() if key not in excluded_keys}
    if table.task_type:
        annotation = GenericAlias(Sequence, table.task_type)
        specs["tasks"] = OptionSpec("tasks", annotation, None, None, (), DEFAULT_GROUP)
    return specs


def _index_specs(config_class: type[Config]) -> dict[str, OptionSpec]:
    """Return the specs by name. They have no flags, so that their errors name the key."""
    return {spec.name: replace(spec, flag=None) for spec in get_option_specs(config_class)}


def _disallow_none(spec: OptionSpec) -> OptionSpec:
    return replace(spec, annotation=reduce(operator.or_, split_union(spec.annotation)))
