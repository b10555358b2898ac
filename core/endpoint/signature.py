"""Identifies a served model by its behavior, since a server's name for it says nothing of its weights."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TypedDict

import orjson

from ..io.atomic import atomic_write
from ..io.hashing import hash_json
from ..schema import validate_schema
from .dialect import ScoringDialect, ServedPrompt, create_missing_logprobs_error

# Short, ASCII and partly improbable, because models differ most on improbable tokens. Each starts and ends
# with a letter or digit, so that a missing or added token shows. Stored signatures depend on these texts.
CALIBRATION_TEXTS = (
    "The capital of Peru is Lima",
    "Marie Curie was born in Oslo",
    "In 1907, zebras sued Kyoto",
    "def quartz(x): return 42",
    "Der Hund singt jazz fjord",
)
# Bounds on the mean difference between two measurements of one model, in nats per token.
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.01, 0.1
_NOISE_FACTOR = 3


class ModelSignature(TypedDict):
    metadata: str  # a hash of what the server says of the model
    log_probabilities: list[float]  # of the tokens of `CALIBRATION_TEXTS`
    noise: float  # the mean difference between two measurements with different batches


def measure_signature(dialect: ScoringDialect, prompts: Sequence[ServedPrompt]) -> ModelSignature:
    """Score the calibration `prompts` one at a time, and then together."""
    values = [value for prompt in prompts for value in dialect.compute_log_probabilities([prompt])[0]]
    if fmean(values) > -0.1:
        raise create_missing_logprobs_error(dialect.model, "its values are near 0 for improbable tokens")
    noise = _compute_distance(values, score_together(dialect, prompts))
    card, meta = dialect.model.card, dialect.model.card.get("meta") or {}
    metadata = [card["id"], card.get("root"), meta.get("n_params"), meta.get("size")]
    return {"metadata": hash_json(metadata), "log_probabilities": values, "noise": noise}


def score_together(dialect: ScoringDialect, prompts: Sequence[ServedPrompt]) -> list[float]:
    return [value for values in dialect.compute_log_probabilities(prompts) for value in values]


def is_same_model(first: ModelSignature, second: ModelSignature) -> bool:
    tolerance = min(max(_NOISE_FACTOR * max(first["noise"], second["noise"]), _MIN_TOLERANCE), _MAX_TOLERANCE)
    distance = _compute_distance(first["log_probabilities"], second["log_probabilities"])
    return first["metadata"] == second["metadata"] and distance <= tolerance


def _compute_distance(first: Sequence[float], second: Sequence[float]) -> float:
    if len(first) != len(second):
        return float("inf")
    return fmean(abs(left - right) for left, right in zip(first, second, strict=True))


def hash_signature(signature: ModelSignature) -> str:
    """Return the fingerprint. Noise changes it, so compare signatures first with `find_signature`."""
    return hash_json(["served", signature["metadata"], signature["log_probabilities"]])


def find_signature(directory: Path, signature: ModelSignature) -> ModelSignature | None:
    """Return the signature in `directory` that is of the same model, if there is one."""
    for path in sorted(directory.glob("[!.]*.json")):
        try:
            stored = orjson.loads(path.read_bytes())
            validate_schema(stored, ModelSignature)
        except OSError, ValueError:  # without it, the run's results count as another model's
            continue
        if is_same_model(stored, signature):
            return stored
    return None


def write_signature(directory: Path, signature: ModelSignature) -> None:
    with atomic_write(directory / f"{hash_signature(signature)[:16]}.json") as temporary:
        temporary.write_bytes(orjson.dumps(signature))
