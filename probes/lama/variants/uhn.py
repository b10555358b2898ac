"""LAMA-UHN (Poerner et al. 2019): LAMA without the facts that can be guessed from the subject's name."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson

from ....core.errors import InputError
from ....core.io.atomic import atomic_write
from ....core.io.downloads import get_cache_directory
from ....core.io.hashing import hash_json
from ....core.io.text import read_json
from ....core.logs import get_logger
from ...fill import probe_fill
from ..config import LamaConfig
from ..examples import RelationExamples
from ..facts import read_facts
from ..official import get_dataset_name, get_relative_path

logger = get_logger(__name__)

FILTER_MODEL = "google-bert/bert-base-cased"
_TOP_K = 3
_SKIP_REASON = "guessable from the name"
# The noun in the prompt of the person name filter, by the relations that it applies to.
_NOUNS = {
    "Google_RE/place_of_birth": "city",
    "Google_RE/place_of_death": "city",
    "TREx/P19": "city",
    "TREx/P20": "city",
    "TREx/P27": "country",
    "TREx/P103": "language",
    "TREx/P1412": "language",
}


def filter_guessable(relations: Sequence[RelationExamples], config: LamaConfig) -> list[RelationExamples]:
    """Return the UHN subsets: those in `config.variant_data`, or else those that the authors' rule gives."""
    if config.variant_data is not None:
        return list(_filter_by_files(relations, Path(config.variant_data).expanduser()))
    return [_filter_by_rule(relation, config) for relation in relations]


def _filter_by_rule(relation: RelationExamples, config: LamaConfig) -> RelationExamples:
    facts = [example.fact for example in relation.examples]
    predictions = {}
    if noun := _NOUNS.get(relation.key):
        predictions = _predict_from_names(
            {name for fact in facts for name in fact.subject.split()}, noun, config
        )
    is_guessable = [
        fact.object.lower() in fact.subject.lower()
        or any(fact.object in predictions.get(name, ()) for name in fact.subject.split())
        for fact in facts
    ]
    return relation.skip_examples(is_guessable, _SKIP_REASON)


def _filter_by_files(relations: Sequence[RelationExamples], directory: Path) -> Iterator[RelationExamples]:
    paths = [directory / get_relative_path(relation.key).replace("/", "_UHN/") for relation in relations]
    if not any(map(Path.is_file, paths)):
        raise InputError(f"There is no {paths[-1]}. --variant-data takes the directory that holds TREx_UHN.")
    for relation, path in zip(relations, paths, strict=True):
        if not path.parent.is_dir():
            logger.warning(f"There is no {path.parent}, so {relation.key} is left out.")
            continue
        pairs = {
            (fact.subject, fact.object) for fact in read_facts(path, get_dataset_name(relation.key)).facts
        }
        is_guessable = [
            (example.fact.subject, example.fact.object) not in pairs for example in relation.examples
        ]
        yield relation.skip_examples(is_guessable, _SKIP_REASON)


def _predict_from_names(names: set[str], noun: str, config: LamaConfig) -> dict[str, list[str]]:
    """Return `FILTER_MODEL`'s top words for each name, in fp32 so that the subset is machine-independent."""
    if not names:
        return {}
    prompts = {f"{name} is a common name in the following {noun} : [MASK] .": name for name in sorted(names)}
    cache_path = get_cache_directory() / "uhn" / f"{hash_json([FILTER_MODEL, list(prompts)])[:24]}.json"
    if not cache_path.exists():
        if config.progress:
            logger.info(f"Running {FILTER_MODEL} on {len(names):,} names. Its predictions are cached.")
        rows = probe_fill(list(prompts), FILTER_MODEL, top=_TOP_K, device=config.device, precision="fp32")
        predictions = {
            prompts[prompt]: tokens.tolist() for prompt, tokens in rows.groupby("sentence")["token"]
        }
        with atomic_write(cache_path) as temporary_path:
            temporary_path.write_bytes(orjson.dumps(predictions))
    return read_json(cache_path)
