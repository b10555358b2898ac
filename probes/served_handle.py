"""A model behind `--endpoint`, and the run in which its results are saved."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..core.distributed import is_under_torchrun
from ..core.endpoint.config import EndpointConfig
from ..core.errors import InputError
from ..core.identity import get_library_versions
from ..core.io.hashing import hash_json
from ..core.models.precision import Precision
from ..core.models.source import ModelSource
from ..core.result_schemas import ModelProvenance, ModelSettings
from ..core.runs import Run
from .config import MultiModelArguments
from .model_handle import BaseModelHandle
lazy from ..core.endpoint.client import EndpointClient
lazy from ..core.endpoint.scorer import ServedScorer
lazy from ..core.endpoint.served_model import ServedModel
lazy from ..core.endpoint.signature import find_signature, hash_signature, write_signature

SERVED_PRECISION = "server"  # a server does not report its number format
_SIGNATURE_DIRECTORY = "signatures"

type LazyServedScorer = ServedScorer  # an alias is evaluated lazily, so the dataclass does not import openai


def resolve_served_models(models: MultiModelArguments) -> dict[str, ModelSource]:
    """Return a source for each model by the name of its run. Its `location` is the server's name for it."""
    if is_under_torchrun():
        raise InputError("--endpoint runs in one process. Omit torchrun, and increase --concurrency.")
    specs = [models.models] if isinstance(models.models, str | Path) else models.models
    if not specs or not all(isinstance(spec, str | Path) for spec in specs):
        raise InputError("With `endpoint`, the model is the server's name for it, not a model in memory.")
    sources = [ModelSource(name, PurePosixPath(name).name.removesuffix(".gguf")) for name in map(str, specs)]
    return models.assign_names([[source] for source in sources])


@dataclass(frozen=True, kw_only=True)
class ServedModelHandle(BaseModelHandle):
    """Its `fingerprint` is that of the model's signature, as the run first recorded it."""

    scorer: LazyServedScorer

    @classmethod
    def prepare(
        cls, model_name: str, name: str, config: EndpointConfig, runs_directory: Path | None
    ) -> ServedModelHandle:
        """Connect to the server, and check that it gives exact log-probabilities.

        Raises:
            EndpointError: If it is unavailable, or lacks the model or the log-probabilities.
            InputError: If the run belongs to another model.
        """
        model = ServedModel(EndpointClient(config), model_name)
        scorer = ServedScorer(model, config.endpoint_tokenizer, runs_directory)
        run = None if runs_directory is None else Run(runs_directory, name)
        if run:
            directory = run.directory / _SIGNATURE_DIRECTORY
            scorer.signature = find_signature(directory, scorer.signature) or scorer.signature
            run.check_ownership(None, hash_signature(scorer.signature))
            write_signature(directory, scorer.signature)
        return cls(name=name, run=run, fingerprint=hash_signature(scorer.signature), scorer=scorer)

    @property
    def label(self) -> str:
        return self.scorer.dialect.model.name

    def resolve_precision(self, requested: Precision) -> str:
        return SERVED_PRECISION

    def describe_setup(self, precision: str) -> ModelSettings:
        setup = [self.fingerprint, self.scorer.prompt_builder.identity, self.scorer.max_tokens]
        return {"precision": precision, "model_sha256": hash_json(setup)[:16]}

    def describe_provenance(self) -> ModelProvenance:
        dialect, model = self.scorer.dialect, self.scorer.dialect.model
        return {
            "model": model.name,
            "in_memory": False,
            "kind": "causal",
            "fingerprint": self.fingerprint,
            "versions": get_library_versions(),
            "endpoint": {
                "url": model.client.redact(model.client.base_url),
                "server": model.client.redact(model.card.get("owned_by") or "") or None,
                "method": dialect.name,
                "tokenizer": self.scorer.prompt_builder.origin,
                "noise": self.scorer.signature["noise"],
            },
        }
