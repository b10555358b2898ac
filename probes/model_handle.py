"""A validated model, and the run in which its results are saved."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import torch

from ..core.distributed import get_distributed_context
from ..core.errors import ModelError
from ..core.identity import Settings, compute_resume_key, get_library_versions, hash_model_setup
from ..core.logs import get_logger
from ..core.models.files import FileState
from ..core.models.kinds import get_model_kind, is_discriminator
from ..core.models.precision import Precision, is_quantized, resolve_precision
from ..core.models.source import ModelSource
from ..core.records import Result
from ..core.result_schemas import ModelProvenance, ModelSettings
from ..core.runs import ResumeCache, Run
from ..core.tokenization.prompt_encoders import create_prompt_encoder
from .config import ProbeConfig

logger = get_logger(__name__)

type Device = torch.device  # an alias is evaluated lazily, so the dataclass does not import torch


@dataclass(frozen=True, kw_only=True)
class BaseModelHandle(ABC):
    """What the runner needs of a model, whether or not this process can load its weights."""

    name: str
    run: Run | None  # None if nothing is saved
    fingerprint: str  # identifies the model in its run

    @property
    @abstractmethod
    def label(self) -> str:
        """The model's name in messages and in `probed_together`."""

    @property
    def saved_path(self) -> str | None:
        """Where the model is saved, which decides whether it owns a run that was trained."""
        return None

    @abstractmethod
    def resolve_precision(self, requested: Precision) -> str:
        """Return the precision to record for a probe that does not report its own."""

    @abstractmethod
    def describe_setup(self, precision: str) -> ModelSettings:
        """Return the model's part of a result's settings."""

    @abstractmethod
    def describe_provenance(self) -> ModelProvenance:
        """Return the model's part of a result's provenance."""

    def open_resume_cache(self, probe_name: str, task: str, settings: Settings) -> ResumeCache | None:
        """Return the run's cache of partial work for these settings, or None if nothing is saved."""
        if self.run is None:
            return None
        return self.run.open_resume_cache(compute_resume_key(probe_name, task, settings, self.fingerprint))

    def check_weights_intact(self) -> None:  # noqa: B027
        """Raise `ModelError` if the memory-mapped weights changed while they were used."""

    def save(self, result: Result, *, verbose: bool) -> None:
        """Write `result` to the run, if there is one."""
        self.check_weights_intact()
        if self.run:
            path = self.run.save(result, self.saved_path)
            if verbose:
                logger.info(f"Saved {path}")


@dataclass(frozen=True, kw_only=True)
class ModelHandle(BaseModelHandle):
    """A model's source, tokenizer and metadata, whether or not its weights are in memory."""

    source: ModelSource
    device: Device
    tokenizer: Any  # one object for all checkpoints with the same config and tokenizer files
    model: Any | None  # None unless it was prepared with `keep_model`; use `load_model`
    model_sha256: str  # a hash of the config and the tokenizer
    revision: str | None  # the commit on the Hub
    base_location: str | None  # of an adapter's base model
    vocabulary_size: int
    parameter_count: int
    config: Any  # the transformers config
    file_states: dict[Path, FileState]  # of the files that last matched `fingerprint`
    _resume_caches: list[ResumeCache] = field(default_factory=list)

    @classmethod
    def prepare(
        cls,
        source: ModelSource,
        name: str,
        probe_config: ProbeConfig,
        *,
        keep_model: bool,
        tokenizer_cache: dict[str, Any] | None = None,
    ) -> ModelHandle:
        """Load and validate a model. Without `keep_model`, its weights are freed afterwards.

        Raises:
            ModelError: If the model cannot be loaded, or does not have the head that `source` requires.
            InputError: If the device or precision is unavailable, or the run belongs to another model.
        """
        device = source.select_device(probe_config.device)
        resolve_precision(probe_config.precision, device)
        runs_directory = probe_config.runs_directory
        tokenizer = source.load_tokenizer(runs_directory, tokenizer_cache)
        file_states = source.stat_files()
        model = source.load_model()
        if source.allows_any_kind and source.needs_lm_head:
            create_prompt_encoder(tokenizer, model.config)  # raises if the model cannot fill a cloze
        if source.as_discriminator and not is_discriminator(model):
            raise ModelError(
                f"--scoring discriminator needs ELECTRA's discriminator, and {source.label} is not one."
            )
        fingerprint = source.compute_fingerprint(model, tokenizer)
        run = None if runs_directory is None else Run(runs_directory, name)
        if run and get_distributed_context().is_rank_zero:
            run.check_ownership(source.saved_path, fingerprint)
        return cls(
            source=source,
            name=name,
            run=run,
            device=device,
            tokenizer=tokenizer,
            model=source.move_to_device(model) if keep_model else None,
            fingerprint=fingerprint,
            model_sha256=hash_model_setup(model.config, tokenizer),
            revision=source.get_revision(),
            base_location=source.get_base_location(),
            vocabulary_size=model.config.get_text_config().vocab_size,
            parameter_count=_count_parameters(model),
            config=model.config,
            file_states=file_states,
        )

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def saved_path(self) -> str | None:
        return self.source.saved_path

    def load_model(self) -> Any:
        """Return the model, loading it again unless it was kept. It is hashed again only if a file changed.

        Raises:
            ModelError: If its weights or config were modified after validation.
        """
        if self.model is not None:
            return self.model
        model = self.source.load_model()
        file_states = self.source.stat_files()
        if self.source.in_memory or file_states != self.file_states:
            self._check_unmodified(model)
            self.file_states.clear()
            self.file_states.update(file_states)
        return self.source.move_to_device(model)

    def _check_unmodified(self, model: Any) -> None:
        for description, expected, actual in [
            ("fingerprint", self.fingerprint, self.source.compute_fingerprint(model, self.tokenizer)),
            ("config hash", self.model_sha256, hash_model_setup(model.config, self.tokenizer)),
        ]:
            if actual != expected:
                raise ModelError(
                    f"Model {self.label} was modified after validation: expected {description} "
                    f"{expected[:12]}, got {actual[:12]}. Copy the checkpoint and pass the copy to --model."
                )

    def resolve_precision(self, requested: Precision) -> str:
        return resolve_precision(requested, self.device)

    def describe_setup(self, precision: str) -> ModelSettings:
        return {"precision": precision, "model_sha256": self.model_sha256}

    def describe_provenance(self) -> ModelProvenance:
        provenance: ModelProvenance = {
            "model": self.source.location,
            "in_memory": self.source.in_memory is not None,
            "kind": get_model_kind(self.config),
            "parameters": self.parameter_count,
            "layers": getattr(self.config.get_text_config(), "num_hidden_layers", None),
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "device": str(self.device),
            "versions": get_library_versions(),
        }
        if self.base_location:
            provenance["base_model"] = self.base_location
        return provenance

    def open_resume_cache(self, probe_name: str, task: str, settings: Settings) -> ResumeCache | None:
        cache = super().open_resume_cache(probe_name, task, settings)
        self._resume_caches.extend([cache] if cache else [])
        return cache

    def check_weights_intact(self) -> None:
        if self.source.inference_device is not None:
            for path, state in self.source.stat_files().items():
                is_mapped = path in self.file_states and path.suffix != ".json"
                if is_mapped and self.file_states[path].is_overwritten_by(state):
                    for cache in self._resume_caches:
                        cache.discard()
                    raise ModelError(
                        f"{path} was overwritten during the evaluation, so the scores were discarded. "
                        "Copy the checkpoint and pass the copy to --model."
                    )


def _count_parameters(model: Any) -> int:
    if is_quantized(model):  # a byte may hold several values
        return model.num_parameters()
    return sum(parameter.numel() for parameter in model.parameters())
