"""The reference path, which is a model's unmodified forward pass in fp32, and its masked-model backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError
from ..models.kinds import is_xlnet
from ..models.precision import is_quantized
from ..nn.module_views import build_fp32_view, has_accelerate_hooks, remove_device_map
from ..nn.packing import to_device
from ..tokenization.cloze import Prompt
from .base import InferenceBackend
from .memory import create_reference_batch_limit


class ReferenceBackend(InferenceBackend):
    def __init__(self, model: Any, tokenizer: Any, token_ids: Tensor | None, device: torch.device) -> None:
        self._model, self._input_device = prepare_reference_model(model, device)
        self._token_ids = token_ids
        self._device = device
        self._first_token_type = get_first_token_type(tokenizer)
        self._mask_id = tokenizer.mask_token_id
        self.batch_limit = create_reference_batch_limit(len(tokenizer), device)

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        # A batch has a single length, because padding changes the output of FNet, ConvBERT and others.
        for length, group in groupby(prompts, key=lambda prompt: len(prompt.ids)):
            batch_size = min(max_rows, max(1, self.batch_limit.max_tokens // length))
            for batch in batched(group, batch_size, strict=False):
                yield self._compute_batch_logits(batch)

    def _compute_batch_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        ids = to_device(np.array([prompt.ids for prompt in prompts]), self._input_device)
        positions = to_device(np.array([prompt.position for prompt in prompts]), self._input_device)
        inputs = build_model_inputs(ids, torch.ones_like(ids), self._first_token_type)
        if is_xlnet(self._model.config):  # no token attends to a mask; the query stream predicts the target
            inputs["perm_mask"] = (ids == self._mask_id).float()[:, None].expand(-1, ids.shape[1], -1)
            inputs["target_mapping"] = F.one_hot(positions[:, None], ids.shape[1]).float()
            positions = torch.zeros_like(positions)
        with use_training_mode(self._model, training=False):
            all_logits = self._model(**inputs, return_dict=True).logits  # [prompts, length, vocabulary]
        logits = all_logits[torch.arange(len(ids), device=ids.device), positions].reshape(len(ids), -1)
        logits = logits.to(self._device, torch.float32)
        return logits if self._token_ids is None else logits[:, self._token_ids]


def cast_to_fp32(model: Any, device: torch.device) -> Any:
    """Return `model` if it already runs in fp32 on `device`, and otherwise a frozen view that does.

    The view shares the matrices that are on `device` or under a `device_map`, and upcasts one at a time.

    Raises:
        ModelError: If a view is needed and the model is quantized or has custom accelerate hooks.
    """
    model = remove_device_map(model, device)
    # Flash attention does not support fp32.
    has_flash_attention = "flash" in str(getattr(model.config, "_attn_implementation", ""))
    if _is_fp32_on_device(model, device) and not has_flash_attention:
        return model
    if is_quantized(model) or has_accelerate_hooks(model):
        raise ModelError(
            "A model that is quantized or has custom accelerate hooks cannot run in fp32. "
            "Load it without either, or pass the directory of its unquantized weights."
        )
    fp32_model = build_fp32_view(model, device)
    if has_flash_attention:
        fp32_model.set_attn_implementation("eager")
    return fp32_model


def get_reference_model(model: Any) -> Any:
    """Return `model` in fp32 on its own device, where it needs no copy."""
    return cast_to_fp32(model, get_input_device(model))


def prepare_reference_model(model: Any, device: torch.device) -> tuple[Any, torch.device]:
    """Return the reference path's model and its inputs' device. A quantized model runs as it is."""
    return (model, get_input_device(model)) if is_quantized(model) else (cast_to_fp32(model, device), device)


def get_input_device(model: Any) -> torch.device:
    # The parameters that a device_map has offloaded are on the meta device.
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def _is_fp32_on_device(model: Any, device: torch.device) -> bool:
    return all((weight.device, weight.dtype) == (device, torch.float32) for weight in model.parameters())


def get_first_token_type(tokenizer: Any) -> int:
    """Return the token type id of a sequence's first token, which is nonzero for Funnel."""
    return tokenizer("a").get("token_type_ids", [0])[0]


def build_model_inputs(ids: Tensor, attention_mask: Tensor, first_token_type: int) -> dict[str, Tensor]:
    inputs = {"input_ids": ids, "attention_mask": attention_mask}
    if first_token_type:
        inputs["token_type_ids"] = torch.zeros_like(ids)
        inputs["token_type_ids"][:, 0] = first_token_type
    return inputs


def compute_output_layer_input(model: Any, layer: Any, inputs: dict[str, Any], *, training: bool) -> Tensor:
    """Run `model` and return the input of its output `layer`. The layer itself runs on an empty batch."""
    layer_inputs = []

    def capture_input(_layer: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        layer_inputs.append(arguments[0])
        return arguments[0][:0]

    with layer.register_forward_pre_hook(capture_input), use_training_mode(model, training=training):
        model(**inputs, return_dict=True)
    return layer_inputs[0]


@contextmanager
def use_training_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Call `model.train(training)`, and restore each submodule's mode on exit."""
    previous_modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in previous_modes:
            module.training = mode
