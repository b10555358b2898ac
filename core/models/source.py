"""Resolving a model argument to its source, and loading its validated config, tokenizer and weights."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import torch
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import ModelError, suggest_names
from ..io.hashing import hash_file, hash_json
from .adapters import ADAPTER_CONFIG, check_no_adapter_layers
from .devices import move_model
from .files import FileState, ModelFiles
from .fingerprint import compute_fingerprint
from .kinds import (
    HEADS,
    ModelKind,
    get_head_name,
    get_model_class_names,
    get_model_kind,
    has_head,
    is_discriminator,
)
from .layout import GENERATOR_DIRECTORY, WEIGHTS_FILE
from .loading import handle_load_errors, load_weights, supports_head
from .locations import locate_directory, locate_model
from .patterns import disambiguate_names, expand_pattern, is_pattern
from .precision import resolve_device
from .tokenizer_validation import check_tokenizer
from .wrappers import unwrap_model

# A Hub id, ID@REVISION, a directory, a run's name or a pattern; or a model in memory with its tokenizer.
type ModelSpec = str | Path | tuple[PreTrainedModel, PreTrainedTokenizerBase]

_FALLBACK_HEADS = ("ForMaskedLM", "ForSequenceClassification", "ForQuestionAnswering")


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. Nothing is loaded on construction.

    Attributes:
        location: A Hub id, ID@REVISION or an absolute path. For a model in memory, its origin or "".
        default_name: The name of its run, unless the user sets one.
        in_memory: The caller's model and tokenizer.
        needs_lm_head: Whether the checkpoint must include its language-model head.
        allows_any_kind: Whether causal and text-to-text models are accepted too.
        as_discriminator: Whether to load ELECTRA's discriminator instead of the generator saved with it.
        inference_device: The `--device` of a caller that runs the model only through an inference backend.
            With it, 16-bit matrices keep their stored dtype, and a quantized checkpoint is accepted.
    """

    location: str
    default_name: str
    in_memory: tuple[Any, Any] | None = None
    needs_lm_head: bool = True
    allows_any_kind: bool = False
    as_discriminator: bool = False
    inference_device: str | None = None
    # Caches the head for which the checkpoint has all weights, once loading has found it.
    _complete_heads: list[str] = field(default_factory=list, init=False, compare=False)

    @classmethod
    def find(cls, spec: ModelSpec, runs_directory: Path | None) -> ModelSource:
        """Resolve `spec` as a directory, else a run's name, else a Hub id. The Hub is not contacted.

        A pattern must match exactly one model.
        """
        if isinstance(spec, tuple):
            return cls._from_memory(unwrap_model(spec[0]), spec[1], runs_directory)
        if not isinstance(spec, str | Path):
            raise ModelError("A model in memory needs its tokenizer too.")
        return cls(*locate_model(spec, runs_directory))

    @classmethod
    def find_all(
        cls, specs: ModelSpec | Sequence[ModelSpec], runs_directory: Path | None
    ) -> list[ModelSource]:
        """Resolve each of `specs`, and a pattern to all of its matches."""
        return [source for group in cls.find_groups(specs, runs_directory) for source in group]

    @classmethod
    def find_groups(
        cls, specs: ModelSpec | Sequence[ModelSpec], runs_directory: Path | None
    ) -> list[list[ModelSource]]:
        """Return the sources for each of `specs`. The matches of patterns have distinct default names."""
        is_pair = isinstance(specs, tuple) and len(specs) == 2 and hasattr(specs[1], "get_vocab")
        spec_list: Any = [specs] if is_pair or isinstance(specs, str | Path) else specs
        if not spec_list:
            raise ModelError("Pass at least one model.")
        matches = {
            index: [
                cls(*locate_directory(path, runs_directory)) for path in expand_pattern(spec, runs_directory)
            ]
            for index, spec in enumerate(spec_list)
            if is_pattern(spec, runs_directory)
        }
        sources = [source for group in matches.values() for source in group]
        names = disambiguate_names(
            [source.default_name for source in sources], [Path(source.location) for source in sources]
        )
        name_by_source = dict(zip(sources, names, strict=True))
        return [
            [replace(source, default_name=name_by_source[source]) for source in matches[index]]
            if index in matches
            else [cls.find(spec, runs_directory)]
            for index, spec in enumerate(spec_list)
        ]

    @classmethod
    def _from_memory(cls, model: Any, tokenizer: Any, runs_directory: Path | None) -> ModelSource:
        origin = str(getattr(model, "name_or_path", ""))
        if origin and Path(origin).is_dir():
            return cls(*locate_directory(Path(origin), runs_directory), (model, tokenizer))
        return cls(origin, Path(origin).name or type(model).__name__, (model, tokenizer))

    @property
    def label(self) -> str:
        """The model's name in error messages."""
        return self.location or self.default_name

    @property
    def saved_path(self) -> str | None:
        return None if self.in_memory else self.location

    @property
    def generator(self) -> ModelSource | None:
        """The ELECTRA generator that is saved inside this model's directory, if there is one."""
        weights_path = self.get_saved_file(GENERATOR_DIRECTORY, WEIGHTS_FILE)
        if weights_path is None:
            return None
        if self.get_saved_file(ADAPTER_CONFIG) or self.get_saved_file(GENERATOR_DIRECTORY, ADAPTER_CONFIG):
            raise ModelError(
                f"{self.label} has an adapter for only one of ELECTRA's two models. Merge it with peft's "
                "merge_and_unload(), and save the result."
            )
        return replace(self, location=str(weights_path.parent))

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles(self.location)

    def get_saved_file(self, *parts: str) -> Path | None:
        """Return a file in the model's directory, or None if it is absent or the model is not local."""
        path = Path(self.saved_path or "", *parts)
        return path if path.is_absolute() and path.is_file() else None

    def get_revision(self) -> str | None:
        """Return the Hub commit of a model that has been loaded, or None if it is not from the Hub."""
        if self.in_memory or Path(self.location).is_absolute():
            return None
        return self._files.get_commit()

    def get_base_location(self) -> str | None:
        """Return a loaded adapter's separate base model, as a directory or ID@COMMIT, or None."""
        return None if self.in_memory else self._files.get_base_location()

    def stat_files(self) -> dict[Path, FileState]:
        """Return the state of the local files that the weights and the config are loaded from."""
        return {} if self.in_memory else self._files.stat_local_files()

    def for_inference(self, device_name: str) -> ModelSource:
        """Return this source for a caller that runs any kind of model, through an inference backend."""
        return replace(self, allows_any_kind=True, inference_device=device_name)

    def move_to_device(self, model: Any) -> Any:
        """Move a model from `load_model` to `inference_device`, and return it. The caller's model stays."""
        if self.inference_device is not None and not self.in_memory:
            move_model(model, self.inference_device)
        return model

    def select_device(self, name: str) -> torch.device:
        """Return the device for `--device`. `auto` leaves a model in memory on its current device."""
        return self.in_memory[0].device if self.in_memory and name == "auto" else resolve_device(name)

    def compute_fingerprint(self, model: Any, tokenizer: Any) -> str:
        """Return the fingerprint. ELECTRA's two models have the same one, so their results share a run."""
        if not self.generator:
            return compute_fingerprint(model, tokenizer)
        paths = [Path(source.location, WEIGHTS_FILE) for source in (self, self.generator)]
        return hash_json([*map(hash_file, paths), tokenizer.get_vocab()])

    def get_config(self, runs_directory: Path | None) -> Any:
        return self.in_memory[0].config if self.in_memory else self.load_config(runs_directory)

    def load_config(self, runs_directory: Path | None) -> Any:
        """Load config.json. If a Hub id fails, the error suggests similar names from `runs_directory`."""
        problem = f"Cannot read the config.json of {self.label}"
        hint = ""
        if not Path(self.location).is_absolute():
            run_names = (
                [path.parent.name for path in runs_directory.glob("*/model")] if runs_directory else []
            )
            hint = suggest_names(self.location, run_names)
            problem = f"Cannot load {self.label} from the Hub (no directory or run has that name)"
        with handle_load_errors(problem, hint):
            return self._files.load_config()

    def load_tokenizer(self, runs_directory: Path | None, cache: dict[str, Any] | None = None) -> Any:
        """Return the tokenizer, after all validation that needs no weights to be loaded.

        Through `cache`, checkpoints with the same config and tokenizer files share one tokenizer.
        """
        if self.in_memory:
            model, tokenizer = self.in_memory
            self._check_model_in_memory(model)
            return self._check_tokenizer(tokenizer, model.config, None)
        config = self.load_config(runs_directory)
        self._check_config(config)
        with handle_load_errors(f"Cannot load the tokenizer of {self.label}"):
            files, repository = self._files, self._files.tokenizer_repository
            # A Hub snapshot has all of the tokenizer's files only after loading.
            if cache and repository.is_local and (key := files.hash_tokenizer_files()) in cache:
                return cache[key]
            tokenizer = files.load_tokenizer(config=config)
        self._check_tokenizer(tokenizer, config, repository.location)
        return tokenizer if cache is None else cache.setdefault(files.hash_tokenizer_files(), tokenizer)

    def _check_tokenizer(self, tokenizer: Any, config: Any, location: str | None) -> Any:
        check_tokenizer(tokenizer, config, self.label, location, is_masked=self._get_kind(config) == "masked")
        return tokenizer

    def load_model(self) -> Any:
        """Return the caller's model, or load the saved one: in fp32, unless `inference_device` is set.

        Raises:
            ModelError: If `needs_lm_head` is set and the checkpoint lacks some weights.
        """
        if self.in_memory:
            return self.in_memory[0]
        if not self.needs_lm_head:
            return self._load_with_saved_head()
        config = self.load_config(None)
        kind = self._get_kind(config)
        if self._should_use_discriminator(config):
            model, missing_names = self.load_with_head("ForPreTraining")
        else:
            model, missing_names = (self.generator or self).load_with_head(get_head_name(kind, config))
        if missing_names:
            raise ModelError(
                f"{self.label} lacks {len(missing_names)} of a {kind} model's weights, such as "
                f"{missing_names[0]}, so they would be random. Use a complete checkpoint, saved with its "
                f"{kind}-LM head."
            )
        return model

    def load_with_head(self, head: str, **config_overrides: Any) -> tuple[Any, list[str]]:
        """Return a new `AutoModel{head}`, and the names of its randomly initialized weights."""
        with handle_load_errors(f"Cannot load the weights of {self.label}"), self._open_files() as files:
            return load_weights(files, head, config_overrides, self.label, self.inference_device)

    @contextmanager
    def _open_files(self) -> Iterator[ModelFiles]:
        """Yield the files. A model in memory is saved first, so that its weights load in the same way."""
        if not self.in_memory:
            yield self._files
            return
        check_no_adapter_layers(self.in_memory[0])
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            copy.deepcopy(self.in_memory[0]).save_pretrained(directory)  # saving modifies the config
            yield ModelFiles(directory)

    def _load_with_saved_head(self) -> Any:
        """Load with the first head that is complete, so that the fingerprint is the same in every probe."""
        config = self.load_config(None)
        heads = [*self._complete_heads, get_head_name(self._get_kind(config), config), *_FALLBACK_HEADS]
        for head in dict.fromkeys(heads):
            if supports_head(config, head):
                model, missing_names = self.load_with_head(head)
                if not missing_names:
                    self._complete_heads[:] = [head]
                    return model
        model, missing_names = self.load_with_head("")
        for name in missing_names:
            model.state_dict()[name].zero_()
        return model

    def _get_kind(self, config: Any) -> ModelKind:
        return (get_model_kind(config) or "masked") if self.allows_any_kind else "masked"

    def _should_use_discriminator(self, model_or_config: Any) -> bool:
        if not is_discriminator(model_or_config):
            return False
        if not (self.as_discriminator or self.generator):
            raise ModelError(
                f"{self.label} is ELECTRA's discriminator, which cannot fill a blank. Pass its generator, or "
                "rank listed answers with probe facts or probe bear and --scoring discriminator."
            )
        return self.as_discriminator

    def _check_model_in_memory(self, model: Any) -> None:
        if any(weight.is_meta for weight in model.parameters()):
            raise ModelError("Some of the model's weights are offloaded. Load it without a device_map.")
        kind = self._get_kind(model.config)
        head = get_head_name(kind, model.config) if self.allows_any_kind else HEADS[kind]
        if self.needs_lm_head and not (has_head(model, head) or self._should_use_discriminator(model)):
            raise ModelError(f"{type(model).__name__} has no {kind}-LM head. Load it with AutoModel{head}.")

    def _check_config(self, config: Any) -> None:
        is_decoder = getattr(config, "is_decoder", False)
        is_masked = config.model_type in get_model_class_names("masked") and not is_decoder
        if not (is_masked or (self.allows_any_kind and get_model_kind(config))):
            kinds = "masked, causal or text-to-text" if self.allows_any_kind else "masked"
            raise ModelError(f"{self.label} ({config.model_type}) is not a {kinds} language model.")
        if str(getattr(config, "position_embedding_type", "")).startswith("relative_key"):
            raise ModelError(f"{self.label} uses relative_key positions, which transformers 5 would ignore.")
