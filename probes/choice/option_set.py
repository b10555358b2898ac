"""A relation's options, deduplicated by one model's tokenization, regardless of which is correct."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...core.errors import InputError
from ...core.logs import get_logger
from ...core.statements import OptionScorer
from ..facts.names import normalize_spelling
from .benchmark import RankingRelation

logger = get_logger(__name__)

type _SpellingKey = tuple[int, ...] | str


@dataclass(frozen=True)
class OptionSet:
    spellings: list[list[str]]  # of each option, its name first
    indices: dict[str, int]  # into `spellings`, by each name that the data has for the option


def build_option_set(scorer: OptionScorer, relation: RankingRelation) -> OptionSet:
    """Merge equivalent options, and assign each spelling to at most one option.

    Options are equivalent if their names have the same tokens, or if each is an alias of the other. A
    spelling that several options share goes to the option whose name it is, or else is dropped.

    Raises:
        InputError: If an option has no tokens or too many, which would invalidate the entire relation.
    """

    def fits_model(text: str) -> bool:
        return 0 < len(scorer.encode_option(text)) < scorer.max_tokens

    def get_key(text: str) -> _SpellingKey:
        """Return the token ids, or `text` if it has unknown tokens, so that unknown words are not merged."""
        return text if scorer.has_unknown_tokens(text) else tuple(scorer.encode_option(text))

    for name in relation.options:
        if not fits_model(name):
            token_count = len(scorer.encode_option(name))
            raise InputError(
                f"The option {name[:60]!r} of {relation.name} has {token_count:,} tokens, "
                f"and the model takes 1 to {scorer.max_tokens - 1:,}. Change or remove it."
            )
    name_keys = {name: get_key(name) for name in relation.options}
    spellings_by_key: dict[_SpellingKey, dict[_SpellingKey, str]] = {}
    for name, key in name_keys.items():
        aliases = (
            text
            for text in relation.aliases.get(name, ())
            if fits_model(text) and not scorer.has_unknown_tokens(text)
        )
        for text in [name, *aliases]:
            spellings_by_key.setdefault(key, {}).setdefault(get_key(text), text)

    indices = _merge_mutual_aliases(spellings_by_key)
    indices_by_spelling = defaultdict(set)
    for key, spellings in spellings_by_key.items():
        for spelling_key in spellings:
            indices_by_spelling[spelling_key].add(indices.get(spelling_key, indices[key]))
    options: list[dict[_SpellingKey, str]] = [{} for _ in set(indices.values())]
    for key, spellings in spellings_by_key.items():
        for spelling_key, text in spellings.items():
            if indices_by_spelling[spelling_key] == {indices[key]}:
                options[indices[key]].setdefault(spelling_key, text)
    option_set = OptionSet(
        [list(spellings.values()) for spellings in options],
        {name: indices[key] for name, key in name_keys.items()},
    )
    _log_similar_options(relation, option_set)
    return option_set


def _merge_mutual_aliases(
    spellings_by_key: dict[_SpellingKey, dict[_SpellingKey, str]],
) -> dict[_SpellingKey, int]:
    """Return an option's index for each name's key, in order of first appearance."""
    nodes = {key: node for node, key in enumerate(spellings_by_key)}
    edges = [
        (nodes[key], nodes[alias_key])
        for key, spellings in spellings_by_key.items()
        for alias_key in spellings
        if key in spellings_by_key.get(alias_key, ())
    ]
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(len(nodes),) * 2)
    return dict(zip(nodes, connected_components(graph, directed=False)[1].tolist(), strict=True))


def _log_similar_options(relation: RankingRelation, option_set: OptionSet) -> None:
    if merged_count := len(relation.options) - len(option_set.spellings):
        logger.info(f"{relation.name}: {merged_count:,} options were merged as spellings of other options.")
    first_names: dict[str, str] = {}
    for name, index in option_set.indices.items():
        if option_set.indices[first := first_names.setdefault(normalize_spelling(name), name)] != index:
            logger.warning(
                f"{relation.name}: {first[:60]!r} and {name[:60]!r} are two options for this model. "
                "If they are equivalent, spell them identically."
            )
            return
