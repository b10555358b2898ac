"""A saved PEFT adapter, such as LoRA, merged into its base model's weights."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
lazy import torch
lazy from peft import PeftConfig, PeftModel, load_peft_weights
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from ..errors import ModelError
from ..logs import get_logger
from .stored_dtype import upcast_weights
lazy from ..nn.module_views import build_fp32_view

logger = get_logger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_UNSUPPORTED_SETTINGS = {
    "megatron_config": "makes peft import a module that the file names",
    "layer_replication": "changes the model's layers",
    "num_virtual_tokens": "adds virtual tokens to each input",
    "alora_invocation_tokens": "applies it to a part of each input",
}
_PEFT_PREFIX = "base_model.model."
_MERGE_TOLERANCE = 1e-3  # relative to the largest output


class AdapterMismatchError(ModelError):
    """The adapter's tensors do not correspond to the model's modules."""


@dataclass(frozen=True)
class PeftAdapter:
    directory: Path
    base_location: str | None
    base_revision: str | None

    @classmethod
    def read(cls, config_path: Path) -> PeftAdapter:
        """Read the config without importing peft, and refuse an adapter that cannot be merged."""
        config = orjson.loads(config_path.read_bytes())
        for setting, effect in _UNSUPPORTED_SETTINGS.items():
            if config.get(setting):
                raise ModelError(f"The adapter cannot be merged: {setting} in {config_path} {effect}.")
        return cls(config_path.parent, config.get("base_model_name_or_path"), config.get("revision"))

    def merge_into(self, model: Any) -> set[str]:
        """Merge into `model` in place, and return the names of the tensors that the adapter stores.

        Only the weights that the adapter changes become fp32.

        Raises:
            AdapterMismatchError: If a tensor is missing, unused or misshapen. `model` is then unusable.
        """
        frozen_names = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        config = PeftConfig.from_pretrained(str(self.directory))
        config.task_type = None  # a task's wrapper needs that task's head; modules_to_save lists it anyway
        tensor_names = {
            name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")
            for name in load_peft_weights(str(self.directory), device="cpu")
        }
        _upcast_named_modules(model, tensor_names)  # peft creates its tensors in their dtypes
        with warnings.catch_warnings(record=True) as caught_warnings, torch.no_grad():
            try:
                peft_model = PeftModel.from_pretrained(
                    model,
                    str(self.directory),
                    config=config,
                    torch_device="cpu",
                    strict_adapter_check="error",
                )
            except (KeyError, RuntimeError, ValueError) as error:
                raise AdapterMismatchError(" ".join(str(error).split())) from error
            for module in model.modules():  # peft renames some tensors, such as those of fused experts
                if isinstance(module, BaseTunerLayer):
                    upcast_weights(module.parameters())
            expected_output = _compute_test_output(peft_model.eval())
            _untie_adapted_weights(model)
            peft_model.merge_and_unload(safe_merge=True)
            _untie_output_bias(model)
            difference = (_compute_test_output(model) - expected_output).abs().max()
        for warning in caught_warnings:
            logger.debug(f"peft: {warning.message}")
        logger.debug(f"Merged the adapter in {self.directory}; outputs differ by {difference:.1e} at most.")
        if not difference <= _MERGE_TOLERANCE * expected_output.abs().max():
            raise ModelError(
                f"The adapter in {self.directory} cannot be merged: the merged model's outputs differ from "
                f"the unmerged model's by {difference:.3g}."
            )
        for name, weight in model.named_parameters():  # peft froze them
            weight.requires_grad_(name not in frozen_names)
        return tensor_names


def _upcast_named_modules(model: Any, tensor_names: Iterable[str]) -> None:
    """Convert the direct weights of each module whose path is a prefix of one of `tensor_names`."""
    prefixes = {name[:index] for name in tensor_names for index in range(len(name)) if name[index] == "."}
    for name, module in model.named_modules(remove_duplicate=False):
        if name in prefixes:
            upcast_weights(module.parameters(recurse=False))


def _compute_test_output(model: Any) -> Any:
    input_ids = torch.arange(5, 13)[None]
    decoder_inputs = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
    return build_fp32_view(model, torch.device("cpu"))(input_ids=input_ids, **decoder_inputs)[0]


def _untie_adapted_weights(model: Any) -> None:
    """Untie each adapted layer, so that merging does not also update the layer that it is tied to."""
    use_counts = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            if use_counts[id(getattr(layer, "weight", None))] > 1:
                layer.weight = torch.nn.Parameter(layer.weight.clone())


def _untie_output_bias(model: Any) -> None:
    """Copy BERT's output bias, which would be lost on saving once peft has untied the embeddings."""
    layer = model.get_output_embeddings()
    if getattr(layer, "bias", None) is not None and not getattr(model.config, "tie_word_embeddings", True):
        layer.bias = torch.nn.Parameter(layer.bias.clone())


def copy_common_weights(source: Any, target: Any, exclude: Container[str]) -> set[str]:
    """Copy the tensors that both models have, except the source's `exclude`. Return the target's names."""
    has_heads = source.base_model is not source and target.base_model is not target

    def get_tensors(model: Any) -> dict[str, tuple[str, Any]]:
        prefix = "" if has_heads else f"{model.base_model_prefix}."
        tensors = model.state_dict(keep_vars=True)
        return {name.removeprefix(prefix): (name, tensor) for name, tensor in tensors.items()}

    source_tensors = {
        key: tensor for key, (name, tensor) in get_tensors(source).items() if name not in exclude
    }
    copied_names = set()
    for key, (name, tensor) in get_tensors(target).items():
        if key in source_tensors and source_tensors[key].shape == tensor.shape:
            if tensor.dtype != source_tensors[key].dtype:  # a merged weight, which 16 bits would round
                upcast_weights([tensor])
            tensor.detach().copy_(source_tensors[key].detach())
            copied_names.add(name)
    return copied_names


def check_no_adapter_layers(model: Any) -> None:
    """Raise `ModelError` for an unmerged model, of which `save_pretrained` would write only the adapter."""
    if getattr(model, "peft_config", None):
        raise ModelError(
            f"{type(model).__name__} has unmerged adapter layers. Pass the adapter's directory instead, or "
            "the model that peft's merge_and_unload() returns."
        )
