"""Matches user-supplied names to LAMA's relations."""

from collections.abc import Collection

from ...core.errors import InputError, suggest_names
from ...core.io.strings import fold_name
from .official import LISTED_WITHOUT_DATA, SENTENCE_DATASETS, get_dataset_name


def index_keys_by_name(keys: Collection[str]) -> dict[str, list[str]]:
    """Return `keys` by each normalized name that selects them: a key, a relation alone or a dataset."""
    keys_by_name: dict[str, list[str]] = {}
    for key in keys:
        for name in set(map(fold_name, (key, *_split_key(key)))):
            keys_by_name.setdefault(name, []).append(key)
    return keys_by_name


def select_relations(name: str, keys: Collection[str], error_prefix: str = "") -> list[str]:
    """Return the `keys` that `name` selects, or raise `InputError` with a suggestion."""
    if matches := index_keys_by_name(keys).get(fold_name(name)):
        return matches
    known_names = {part for key in keys if key not in LISTED_WITHOUT_DATA for part in _split_key(key)}
    characters = sorted(fold_name(name))
    anagrams = [known for known in sorted(known_names) if sorted(fold_name(known)) == characters]
    dataset, relation = _split_key(name)
    # ConceptNet/IsA is a score key, but can be probed only as ConceptNet.
    hint = suggest_names(dataset if dataset in SENTENCE_DATASETS else relation, anagrams or known_names)
    hint = hint or " Names look like P19, place_of_birth, Squad or TREx."
    raise InputError(f"{error_prefix}Unknown relation {name[:80]!r}.{hint}")


def _split_key(key: str) -> tuple[str, str]:
    return get_dataset_name(key), key.rpartition("/")[2]
