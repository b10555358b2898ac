"""The identity of results: when two are the same, when they are comparable, and when one is outdated.

A result's `settings` hold everything that determines its numbers, except the weights, which its run pins.
Its key, its resume key and a report's choice of results are all functions of that description.
"""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any, Protocol

import orjson

from .io.hashing import hash_json
from .result_schemas import LimitSettings

type Settings = Mapping[str, Any]

# Two models' results are comparable although these differ. Any other setting is an evaluation condition.
# A word list matters only through the `candidates` that it yields.
_NON_CONDITION_SETTINGS = frozenset(["model", "model_sha256", "precision", "seed", "vocab_sha256"])
# These depend on the content of a command's files, so they can change while the command stays the same.
_CONTENT_SETTINGS = frozenset(
    [
        "data_sha256",
        "train_sha256",
        "vocab_sha256",
        "model_sha256",
        "relations",
        "templates",
        "questions",
        "examples",
        "tilt",
    ]
)
# A stored result that lacks one of these was made under another rule: for `--limit`, or for ConceptNet.
_RULE_SETTINGS = frozenset(["sampling", "conceptnet"])
# The provenance keys that record a command's data options.
_REQUEST_PROVENANCE = (
    *("data", "dev", "test", "transfer", "templates", "vocab", "tilt"),  # paths
    *("command", "relations_asked", "limit", "train_limit", "columns", "column", "label_column"),
)

_IGNORED_CONFIG_KEYS = frozenset(
    ["_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "return_dict"]
)
_SAMPLE_TEXT = "Gödel's 2nd  café, 東京 ÅB_c\n"


class IdentifiedResult(Protocol):
    """The fields of a record that determine its identity."""

    @property
    def probe(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def created(self) -> str: ...
    @property
    def settings(self) -> Settings: ...
    @property
    def provenance(self) -> Mapping[str, Any]: ...


def compute_result_key(probe: str, task: str, settings: Settings) -> str:
    return f"{probe}-{task}-{hash_json(settings)[:12]}"


def compute_resume_key(probe: str, task: str, settings: Settings, fingerprint: str) -> str:
    """Return the resume cache's key. It includes `fingerprint`, as a run without results pins no weights."""
    return hash_json([probe, task, settings, fingerprint, get_library_versions()])


def select_conditions(settings: Settings, *ignored: str) -> dict[str, Any]:
    """Return the settings that two models' results must share to be compared as they are."""
    return {
        key: value
        for key, value in settings.items()
        if key not in _NON_CONDITION_SETTINGS and key not in ignored
    }


def find_outdated[ResultT: IdentifiedResult](results: Iterable[ResultT]) -> list[ResultT]:
    """Return those of one run's results whose input was edited and then probed again.

    A later result reveals an edit in one of two ways. Its `provenance["inputs"]`, which hash all of each
    input whatever `--limit` is, differ; or it comes from the same request, and its content settings differ.
    """
    ordered = sorted(results, key=lambda result: result.created)
    requests = [_describe_request(result) for result in ordered]
    newest_by_request = dict(zip(requests, ordered, strict=True))
    newest_inputs: dict[str, str] = {}
    for result in ordered:
        newest_inputs |= result.provenance.get("inputs", {})
    return [
        result
        for result, request in zip(ordered, requests, strict=True)
        if not result.provenance.get("inputs", {}).items() <= newest_inputs.items()
        or (request is not None and _has_content_changed(result, newest_by_request[request]))
    ]


def _describe_request(result: IdentifiedResult) -> str | None:
    """Return a key for the data options of a result's command, or None if its record does not have them."""
    provenance, settings = result.provenance, result.settings
    if "limit" not in provenance and "limit" not in settings:
        return None
    options = [provenance.get(name) for name in _REQUEST_PROVENANCE]
    options += [settings.get("limit"), settings.get("eval_only"), "tilt" in settings]
    is_lama_variant = "compared" in provenance and "candidates" in settings
    if is_lama_variant and len(provenance.get("probed_together", [])) > 1:
        options.append(provenance["probed_together"])  # their shared vocabulary determines `relations`
    return repr([result.probe, result.task, {index: value for index, value in enumerate(options) if value}])


def _has_content_changed(earlier: IdentifiedResult, later: IdentifiedResult) -> bool:
    keys = _RULE_SETTINGS | (_CONTENT_SETTINGS & earlier.settings.keys() & later.settings.keys())
    if "train_limit" not in later.provenance:  # an unrecorded --train-limit also changes this hash
        keys -= {"train_sha256"}
    return any(earlier.settings.get(key) != later.settings.get(key) for key in keys)


def describe_limit(limit: int | None) -> LimitSettings:
    """Return the settings of `--limit`. A stored result without `sampling` took its file's first rows."""
    return {"limit": None} if limit is None else {"limit": int(limit), "sampling": "seeded"}


def have_same_sampling(all_settings: Iterable[Settings]) -> bool:
    """Return whether `--limit` means the same in each of the results that has one."""
    return len({settings.get("sampling") for settings in all_settings if settings.get("limit")}) < 2


def hash_model_setup(config: Any, tokenizer: Any) -> str:
    """Return the setting `model_sha256`: a hash of the config and the tokenizer, without the weights."""
    fields = {  # without defaults, so that a field that transformers adds later changes no key
        key: value
        for key, value in config.to_dict().items()
        if key not in _IGNORED_CONFIG_KEYS and value != getattr(type(config), key, None)
    } | {"model_type": config.model_type}
    encoded = orjson.dumps(fields, default=str, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_SORT_KEYS)
    return hash_json([encoded.decode(), hash_tokenizer(tokenizer)])[:16]


def hash_tokenizer(tokenizer: Any) -> str:
    """Return a hash of the pipeline, the special tokens and the maximum length."""
    if tokenizer.is_fast:  # each call resets truncation and padding
        pipeline = orjson.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        pipeline = [tokenizer.get_vocab(), tokenizer(_SAMPLE_TEXT)["input_ids"]]
    roles = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    return hash_json([pipeline, roles, str(tokenizer.model_max_length)])


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("factlab", "torch", "transformers", "tokenizers")}
