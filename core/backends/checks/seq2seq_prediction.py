"""The self-check of `Predictor`'s optimized backend for seq2seq models."""

import torch
from torch import Tensor

from ...tokenization.cloze import Prompt
from ..reference import get_reference_model
from ..reference_decoder import ReferenceDecoderBackend
from .prediction import PredictionCheck

_MAX_DECODER_LENGTH = 24  # the reference computes the entire vocabulary at every decoder position


class Seq2SeqPredictionCheck(PredictionCheck):
    def compute_expected(self) -> Tensor:
        model = get_reference_model(self._model)
        reference = ReferenceDecoderBackend(model, self._tokenizer, None, model.device)
        prompts = [prompt for ids in self._compared_sequences for prompt in self._build_prompts(ids)]
        return torch.cat(list(reference.compute_logits(prompts, len(prompts)))).cpu()

    def _build_prompts(self, ids: tuple[int, ...]) -> list[Prompt]:
        """Return prompts with the source `ids`, whose decoder inputs form a tree with two branches."""
        start_id = getattr(self._model.config, "decoder_start_token_id", None) or 0
        long_input = (start_id, *ids)[: min(len(ids), _MAX_DECODER_LENGTH)]
        trunk = long_input[: 1 + len(long_input) // 3]
        decoder_inputs = [trunk[:1], trunk, long_input, (*trunk, *ids[-2:])]
        return [Prompt(ids, 0, decoder_ids) for decoder_ids in decoder_inputs]
