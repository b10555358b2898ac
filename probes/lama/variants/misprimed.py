"""Misprimed LAMA (Kassner and Schütze 2020), with their random primes. Rows hold their prompts."""

from pathlib import Path

import orjson

from ....core.errors import InputError
from ....core.io.downloads import fetch_json_lines, get_cache_directory
from ...facts.names import get_natural_sort_key
from ..config import LamaConfig
from ..data import LamaBenchmark, locate_data, read_relation, read_word_list, select_keys
from ..official import SENTENCE_DATASETS
from ..probe import LamaData
from ..protocols import PROTOCOLS
from .contrasts import add_field_contrasts

_DATA_URL = "https://raw.githubusercontent.com/norakassner/LAMA_primed_negated/690437fd8018ac3c127f7e3aeff07a89e5f5b50b/data"


def load_misprimed(config: LamaConfig) -> LamaData:
    row_counts: dict[str, int] = orjson.loads(Path(__file__).with_name("misprimed.json").read_bytes())
    if config.variant_data is None:
        directory = fetch_json_lines(_DATA_URL, get_cache_directory() / "misprimed", row_counts)
    else:
        directory = Path(config.variant_data).expanduser()
        if (directory / "misprimed").is_dir():
            directory /= "misprimed"
    file_names = {_get_relation_key(name): name for name in row_counts}
    files = {key: directory / name for key, name in file_names.items() if (directory / name).is_file()}
    if not files:
        raise InputError(f"{directory} has none of the misprimed files, such as {next(iter(row_counts))}.")
    keys = select_keys(config.relation_names, files, directory) if config.relation_names else files
    relations = [read_relation(key, files[key], None) for key in sorted(keys, key=get_natural_sort_key)]
    examples = [
        add_field_contrasts(
            PROTOCOLS["lama"].build_examples(relation, config.limit), "masked_misprimed", "no prime"
        )
        for relation in relations
    ]

    _, word_list = locate_data(config, get_cache_directory() / "lama")
    words, words_origin = read_word_list(word_list, config.protocol)
    origin = "official" if config.variant_data is None else str(directory.absolute())
    partial = []
    if len(relations) < len(row_counts):
        partial.append(f"{len(relations)} of {len(row_counts)} relations")
    if any(len(relation.facts) != row_counts[file_names[relation.key]] for relation in relations):
        partial.append("other rows than the official data has")
    if config.limit is not None:
        partial.append(f"--limit {config.limit}")
    benchmark = LamaBenchmark(origin=origin, relations=relations, words=words, words_origin=words_origin)
    return LamaData(benchmark, examples, partial=partial)


def _get_relation_key(file_name: str) -> str:
    """Map GoogleRE/random/date_of_birth.jsonl to Google_RE/date_of_birth."""
    dataset = file_name.partition("/")[0].replace("GoogleRE", "Google_RE")
    relation = Path(file_name).stem.removesuffix("_random")
    return relation if relation in SENTENCE_DATASETS else f"{dataset}/{relation}"
