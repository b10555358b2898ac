"""The reference path of generation: transformers' `generate` in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..backends.memory import BatchLimit
from ..backends.reference import prepare_reference_model, use_training_mode
from ..backends.reference_decoder import check_causal
from ..errors import ModelError
from ..nn.packing import to_device
from .continuation import Continuation

_BATCH_TOKENS = 4096  # bounds the key-value cache


def get_decoder_start_id(model: Any) -> int:
    """Return the first decoder token of a text-to-text model, or raise `ModelError`."""
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in (getattr(model, "generation_config", None), model.config):
            if isinstance(token_id := getattr(config, name, None), int):
                return token_id
    raise ModelError("The model's config has no decoder_start_token_id.")


class ReferenceGenerationBackend:
    """Runs batches of prompts of one length, because padding changes the output of some models."""

    def __init__(self, model: Any, device: torch.device) -> None:
        model, self._input_device = prepare_reference_model(model, device)
        is_seq2seq = getattr(model.config, "is_encoder_decoder", False)
        if not is_seq2seq:
            check_causal(model)
        self._model = model
        self._config = GenerationConfig(
            decoder_start_token_id=get_decoder_start_id(model) if is_seq2seq else None
        )
        self.batch_limit = BatchLimit(_BATCH_TOKENS, device)

    def complete(self, continuations: Sequence[Continuation]) -> None:
        by_length = sorted(continuations, key=_get_prompt_length)
        for length, group in groupby(by_length, key=_get_prompt_length):
            batch_size = max(1, self.batch_limit.max_tokens // (length + by_length[0].max_new_tokens))
            for batch in batched(group, batch_size, strict=False):
                self._complete_batch(batch)

    def _complete_batch(self, batch: Sequence[Continuation]) -> None:
        def append_tokens(_ids: Tensor, logits: Tensor) -> Tensor:
            token_ids = logits.argmax(1, keepdim=True)
            values = logits.float().log_softmax(1).gather(1, token_ids)
            for continuation, (token_id,), (value,) in zip(
                batch, token_ids.tolist(), values.tolist(), strict=True
            ):
                if not continuation.generation:
                    continuation.append(token_id, value)
            return logits

        def get_finished_rows(ids: Tensor, *_arguments: Any, **_options: Any) -> Tensor:
            return torch.tensor([bool(continuation.generation) for continuation in batch], device=ids.device)

        ids = to_device(np.array([continuation.prompt for continuation in batch]), self._input_device)
        with (
            use_training_mode(self._model, training=False),
            _use_generation_config(self._model, self._config),
        ):
            self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=batch[0].max_new_tokens,
                logits_processor=LogitsProcessorList([append_tokens]),
                stopping_criteria=StoppingCriteriaList([get_finished_rows]),
            )


@contextmanager
def _use_generation_config(model: Any, config: Any) -> Iterator[None]:
    """Replace the config of `model`, and of a model that it wraps, inside the block.

    `generate` fills unset options from the model's own config, which may ask for sampling or penalties.
    """
    previous_configs = {
        module: module.generation_config for module in model.modules() if "generation_config" in vars(module)
    }
    try:
        for module in previous_configs:
            module.generation_config = config
        yield
    finally:
        for module, previous_config in previous_configs.items():
            module.generation_config = previous_config


def _get_prompt_length(continuation: Continuation) -> int:
    return len(continuation.prompt)
