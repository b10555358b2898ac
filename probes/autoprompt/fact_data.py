"""AutoPrompt's training and held-out facts for the T-REx relations. LAMA's facts are the test set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.io.downloads import fetch_archive, get_cache_directory
from ...core.io.hashing import hash_json
from ...core.tokenization.trigger_templates import TriggerTemplate
from ..data_directory import find_benchmark_directory
from ..facts.names import get_natural_sort_key
from ..lama import official
from ..lama.config import LamaConfig
from ..lama.data import load_benchmark, locate_data
from ..lama.facts import read_facts
from ..lama.names import select_relations
from .config import AutoPromptConfig
from .data import SAMPLE, SAMPLE_DIRECTORY

ARCHIVE_URL = "https://nlp.cs.princeton.edu/projects/optiprompt/data.tar.gz"
_TRAIN_FILE = "train.jsonl"
_HELD_OUT_FILE = "dev.jsonl"

type FactPair = tuple[str, str]  # a subject and its object


@dataclass(frozen=True, kw_only=True)
class FactData:
    pattern: TriggerTemplate
    train: dict[str, list[FactPair]]  # by relation key, such as "TREx/P19"
    held_out: dict[str, list[FactPair]]
    origin: str  # "official", "sample" or a path
    lama_arguments: dict[str, Any]  # the keywords of `probe_lama` that select the test set

    @property
    def sha256(self) -> str:
        return hash_json([self.train, self.held_out])


def load_fact_data(config: AutoPromptConfig) -> FactData:
    """Load the facts of `config.relations`, and validate the template and LAMA's test set."""
    pattern = config.pattern
    directory = _locate_facts(config.data)
    relation_directories = _select_relation_directories(directory, config)
    lama_arguments: dict[str, Any] = {
        "data": _locate_lama(config),
        "relations": list(relation_directories),
        "limit": config.limit,
    }
    lama_config = LamaConfig(**lama_arguments)
    load_benchmark(*locate_data(lama_config), lama_config)  # so that invalid data fails before the search
    origin = "official"
    if config.data is not None:
        origin = SAMPLE if config.data == SAMPLE else str(directory.absolute())
    return FactData(
        pattern=pattern,
        train={key: _read_pairs(path / _TRAIN_FILE) for key, path in relation_directories.items()},
        held_out={key: _read_pairs(path / _HELD_OUT_FILE) for key, path in relation_directories.items()},
        origin=origin,
        lama_arguments=lama_arguments,
    )


def _locate_facts(data: str | Path | None) -> Path:
    if data == SAMPLE:
        return SAMPLE_DIRECTORY
    if data is not None:
        return find_benchmark_directory(data, "autoprompt-facts", f"P*/{_TRAIN_FILE}")
    relations = [
        key.removeprefix("TREx/") for key in official.RELEASE if official.get_dataset_name(key) == "TREx"
    ]
    members = [f"{relation}/{name}" for relation in relations for name in (_TRAIN_FILE, _HELD_OUT_FILE)]
    return fetch_archive(
        ARCHIVE_URL, get_cache_directory() / "autoprompt" / "data.tar.gz", "data/autoprompt_data", members
    )


def _locate_lama(config: AutoPromptConfig) -> str | Path | None:
    """Return `--lama-data`, or else `--data` if it holds LAMA too. None means the official download."""
    if config.lama_data:
        return config.lama_data
    if config.data == SAMPLE:
        return SAMPLE
    has_lama = config.data and find_benchmark_directory(config.data, "lama").name.lower() == "lama"
    return config.data if has_lama else None


def _select_relation_directories(directory: Path, config: AutoPromptConfig) -> dict[str, Path]:
    """Return the directory of each requested relation by its key, in natural order."""
    available = {
        f"TREx/{path.parent.name.upper()}": path.parent for path in directory.glob(f"*/{_TRAIN_FILE}")
    }
    if not available:
        raise InputError(
            f"{directory} has no subdirectory like P19 with a {_TRAIN_FILE}. --data takes AutoPrompt's facts."
        )
    names = LamaConfig(relations=config.relations).relation_names or ["TREx"]
    keys = {key for name in names for key in select_relations(name, available, error_prefix=f"{directory}: ")}
    return {key: available[key] for key in sorted(keys, key=get_natural_sort_key)}


def _read_pairs(path: Path) -> list[FactPair]:
    return [(fact.subject, fact.object) for fact in read_facts(path, "TREx").facts]
