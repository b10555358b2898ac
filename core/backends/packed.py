"""The optimized inference backend of masked models: `Encoder` on frozen weights and packed batches.

Only the blocks' matrix multiplications use the requested precision. With the residual stream, the norms or
the head in bf16, logits would tie and scores would change.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..models.precision import Precision
from ..nn.encoder import Encoder
from ..nn.log_softmax import MixedPrecisionLogSoftmax
from ..nn.packing import PackedBatch, count_new_tokens, split_by_tokens
from ..nn.specs import EncoderSpec
from ..nn.weights import FrozenWeights
from ..system import ceil_div
from ..tokenization.cloze import Prompt
from .base import StateBackend
from .memory import create_optimized_batch_limit


class PackedBackend(StateBackend):
    def __init__(
        self, spec: EncoderSpec, token_ids: Tensor | None, device: torch.device, precision: Precision
    ) -> None:
        weights = FrozenWeights(device, precision)
        self._device = device
        self.batch_limit = create_optimized_batch_limit(device)
        self._encoder = Encoder(spec, weights)
        self._output_layer = weights.build_output_layer(spec.output_layer, token_ids)
        self.log_softmax = MixedPrecisionLogSoftmax(spec.output_layer, device, precision)

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        return map(self._output_layer, self.compute_states(prompts, max_rows))

    def compute_states(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        # The output layer reads its entire weight at each call, so several batches share one call.
        pending_states: list[Tensor] = []
        for span in split_by_tokens(count_new_tokens(prompts), self.batch_limit.max_tokens):
            batch = PackedBatch.from_prompts(prompts[span], self._device)
            pending_states.append(self._encoder(batch)[: batch.target_count])
            if sum(map(len, pending_states)) > max_rows // 2 or span.stop == len(prompts):
                states = torch.cat(pending_states)
                yield from states.tensor_split(ceil_div(len(states), max_rows))
                pending_states = []
