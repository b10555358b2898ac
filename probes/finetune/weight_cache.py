"""Builds a checkpoint's models, with any head, from one read of its weights."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, modeling_utils, utils

from ...core.io.hub import ModelRepository
from ...core.models.loading import handle_load_errors
from ...core.models.source import ModelSource

# With one of these, `from_pretrained` reads other files, converts dtypes itself, or selects a sub-config.
_UNSUPPORTED_CONFIG_FIELDS = ("transformers_weights", "extra_files", "quantization_config", "sub_configs")


@dataclass(frozen=True)
class CachedModelSource(ModelSource):
    """A source that keeps its checkpoint's tensors in memory from the first load until `clear_cache`.

    The models that it loads share those tensors, so a caller must copy a model before modifying it. A model
    in memory, an adapter, and a quantized or composite model are loaded without the cache.
    """

    # By location, because `dataclasses.replace` shares it, even with the source of ELECTRA's generator.
    state_dicts: dict[str, dict[str, Tensor]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_source(cls, source: ModelSource) -> CachedModelSource:
        return cls(**{item.name: getattr(source, item.name) for item in fields(source) if item.init})

    def clear_cache(self) -> None:
        self.state_dicts.clear()

    def load_with_head(self, head: str, **config_overrides: Any) -> tuple[Any, list[str]]:
        with handle_load_errors(f"Cannot load the weights of {self.label}"):
            loaded = self._load_from_cache(head, config_overrides)
        return loaded or super().load_with_head(head, **config_overrides)

    def _load_from_cache(self, head: str, config_overrides: dict[str, Any]) -> tuple[Any, list[str]] | None:
        """Return what `ModelSource.load_with_head` returns, or None if the cache does not support it."""
        if self.in_memory or self._files.adapter:
            return None
        repository = self._files.base
        config = AutoConfig.from_pretrained(
            repository.name_or_path,
            trust_remote_code=False,
            **repository.download_options,
            **config_overrides,
        )
        model_class = getattr(transformers, f"AutoModel{head}")._model_mapping.get(type(config), None)
        is_standard = not any(getattr(config, name, None) for name in _UNSUPPORTED_CONFIG_FIELDS)
        if not (
            is_standard and isinstance(model_class, type) and (paths := self._files.fetch_weight_paths())
        ):
            return None
        if self.location not in self.state_dicts:
            self.state_dicts[self.location] = read_state_dict(paths)
        return _build_model(model_class, config, self.state_dicts[self.location], repository)


def read_state_dict(paths: list[Path]) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint's files, with floats as fp32."""
    # Copied, because the tensors are views of a mapped file, which another process may overwrite.
    return {
        name: tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for path in paths
        for name, tensor in modeling_utils.load_state_dict(path, weights_only=True).items()
    }


def _build_model(
    model_class: Any, config: Any, state_dict: dict[str, Tensor], repository: ModelRepository
) -> tuple[Any, list[str]]:
    """Return the model, and the names of its weights that `state_dict` lacks or has in another shape."""
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(state_dict),
        dtype=torch.float32,
        attn_implementation="eager",  # a config may otherwise name a kernel to download and run
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model.name_or_path = model.config.name_or_path = repository.name_or_path
    if model.can_generate() and (path := repository.fetch_file(utils.GENERATION_CONFIG_NAME)):
        model.generation_config = GenerationConfig.from_pretrained(path.parent)
    return model, sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
