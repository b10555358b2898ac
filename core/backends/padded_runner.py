"""Runs a transformers model on packed sequences, by padding its inputs and unpadding its outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.samplers import compute_row_positions
from ..models.context_length import get_max_positions
from ..models.kinds import get_model_kind
from ..nn.packing import to_device
from .padding import pad_sequences
from .reference import build_model_inputs, get_first_token_type

# A sequence's padded length depends only on its length, because padding changes some models' output.
_PADDED_LENGTH_MULTIPLE = 32

# A model's keyword arguments -> [sequences, positions, width]. A classifier has one position.
PaddedFunction = Callable[[dict[str, Tensor]], Tensor]


class PaddedRunner:
    """Batches consecutive sequences of equal padded length. Without `allows_padding`, none is padded."""

    def __init__(self, model: Any, tokenizer: Any, *, allows_padding: bool = True) -> None:
        config = model.config
        self.model = model
        # XLNet's classifier may pool the last position or the mean of all positions, including padding.
        pools_padding = config.model_type == "xlnet" and config.summary_type != "first"
        self._length_multiple = _PADDED_LENGTH_MULTIPLE if allows_padding and not pools_padding else 1
        self._first_token_type = get_first_token_type(tokenizer)
        # A causal classifier finds the end of a sequence by the `pad_token_id` of its config.
        config_pad_id = None if get_model_kind(config) == "masked" else getattr(config, "pad_token_id", None)
        self._pad_id = (tokenizer.pad_token_id or 0) if config_pad_id is None else config_pad_id

    def run(
        self,
        function: PaddedFunction,
        ids: np.ndarray,
        lengths: np.ndarray,
        output_indices: np.ndarray,
        embedding_offsets: Tensor | None,
        token_inputs: dict[str, np.ndarray],
    ) -> Tensor:
        """Return the outputs of `function` at `output_indices`, which are increasing indices into `ids`.

        `embedding_offsets` [tokens, width] are added to the word embeddings. `token_inputs` are additional
        keyword arguments of the model, packed like `ids`.
        """
        device = self.model.device
        padded_lengths = (lengths + -lengths % self._length_multiple).clip(max=get_max_positions(self.model))
        columns: dict[str, Any] = {"input_ids": ids, "attention_mask": 1} | token_inputs
        padded_inputs = {
            name: pad_sequences(
                values, lengths, padded_lengths.max(), self._pad_id if name == "input_ids" else 0
            )
            for name, values in columns.items()
        }
        row_indices = np.arange(len(lengths)).repeat(lengths)
        positions = compute_row_positions(lengths)
        outputs = []
        for rows in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(padded_lengths)) + 1):
            first_row = rows[0]
            inputs = {
                name: to_device(array[rows, : padded_lengths[first_row]], device)
                for name, array in padded_inputs.items()
            }
            mask = inputs["attention_mask"]
            offsets = None
            if embedding_offsets is not None:
                start = lengths[:first_row].sum()
                offsets = embedding_offsets[start : start + lengths[rows].sum()]
            with _add_embedding_offsets(self.model, mask, offsets):
                output = function(
                    build_model_inputs(inputs["input_ids"], mask, self._first_token_type) | inputs
                )
            indices = output_indices[np.isin(row_indices[output_indices], rows)]
            flat_indices = (row_indices[indices] - first_row) * output.shape[1] + positions[indices]
            outputs.append(output.flatten(0, 1).index_select(0, to_device(flat_indices, device)))
        return torch.cat(outputs)

    def compute_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the logits as a `PaddedFunction`. A span model's two columns are its start and end."""
        outputs = self.model(**inputs, return_dict=True)
        if "start_logits" in outputs:
            return torch.stack([outputs.start_logits, outputs.end_logits], 2)
        return outputs.logits if outputs.logits.ndim == 3 else outputs.logits[:, None]


@contextmanager
def _add_embedding_offsets(model: Any, mask: Tensor, offsets: Tensor | None) -> Iterator[None]:
    """Add `offsets` to the first word embedding lookup by a hook. Not every model takes `inputs_embeds`."""
    if offsets is None:
        yield
        return

    def add_offsets(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        for hook in hooks:
            hook.remove()
        return embeddings.index_put(tuple(mask.nonzero().T), offsets.to(embeddings.dtype), accumulate=True)

    weight = model.get_input_embeddings().weight
    hooks = [
        module.register_forward_hook(add_offsets)
        for module in model.modules()
        if "Embedding" in type(module).__name__ and getattr(module, "weight", None) is weight
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
