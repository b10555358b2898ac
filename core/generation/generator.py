"""`Generator`: a local model's greedy continuations, on whichever backend supports the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..backends.prefix_tree import supports_prefix_tree
from ..backends.selection import select_backend
from ..errors import InputError, ModelError
from ..models.context_length import get_max_tokens
from ..models.kinds import get_model_kind
from ..models.precision import (
    EffectivePrecision,
    Precision,
    describe_quantized_precision,
    disable_mixed_precision,
    is_quantized,
    resolve_precision,
)
from ..models.wrappers import unwrap_model
from ..nn.families import get_seq2seq_specs
from ..nn.module_views import remove_device_map
from ..result_schemas import BackendProvenance
from ..system import retain_freed_memory
from ..terminal import ProgressCallback
from .causal import CausalGenerationBackend
from .check import GenerationCheck
from .continuation import Continuation, GenerationBackend, StopCriteria, get_end_token_ids
from .outputs import Generation
from .reference import ReferenceGenerationBackend, get_decoder_start_id
from .seq2seq import Seq2SeqGenerationBackend


class Generator:
    """Generates greedily from a causal or text-to-text model, which it never modifies.

    Of the model's generation config, only the end tokens and the decoder's start token apply. Create one
    generator for a model and call `generate` repeatedly: shared prefixes stay cached between calls.

    Attributes:
        path: `OPTIMIZED_PATH` or `REFERENCE_PATH`. `use_reference` forces the latter.
        precision: The effective precision, which is fp32 on the reference path unless the model is quantized.
        fallback_reason: Why the optimized backend failed its self-check, or None.
        end_token_ids: The tokens that end a generation.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        device: torch.device,
        precision: Precision = "auto",
        use_reference: bool = False,
    ) -> None:
        precision = resolve_precision(precision, device)
        model = remove_device_map(unwrap_model(model), device)
        model_kind = get_model_kind(model.config)
        if model_kind not in ("causal", "text-to-text"):
            raise ModelError(f"Generation needs a causal or text-to-text model, not {type(model).__name__}.")
        self.device = device
        self.end_token_ids = get_end_token_ids(model, tokenizer)
        self._tokenizer = tokenizer
        self._is_causal = model_kind == "causal"
        self._max_tokens = get_max_tokens(model, tokenizer)
        use_reference = use_reference or is_quantized(model)
        selection = select_backend(
            build_optimized=None if use_reference else _get_backend_builder(model, device, precision),
            build_check=partial(GenerationCheck, model, tokenizer, device, precision),
            build_reference=partial(ReferenceGenerationBackend, model, device),
            device=device,
            precision=precision,
        )
        self._backend = selection.backend
        self.path: str = selection.path
        self.precision: EffectivePrecision = selection.precision
        if is_quantized(model):
            self.precision = describe_quantized_precision(model)
        self.fallback_reason = selection.fallback_reason

    def describe_backend(self) -> BackendProvenance:
        """Return the backend's entries of a result's provenance."""
        return {"path": self.path, "fallback": self.fallback_reason}

    def get_max_prompt_length(self, max_new_tokens: int) -> int:
        """Return the most tokens that a prompt may have. It is 0 if `max_new_tokens` fills the context."""
        if self._is_causal:
            return max(0, self._max_tokens - max_new_tokens)
        return self._max_tokens if max_new_tokens <= self._max_tokens else 0

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_new_tokens: int,
        stop: Sequence[str] = (),
        on_progress: ProgressCallback = lambda _: None,
    ) -> list[Generation]:
        """Return the continuation of each prompt, whose token ids include any special tokens.

        `on_progress` receives the number of newly finished prompts. Duplicates are computed once.

        Raises:
            InputError: If a prompt is empty or exceeds `get_max_prompt_length`, or `max_new_tokens` < 1.
            ModelError: If the model's output is not finite, or one prompt does not fit in memory.
        """
        prompt_tuples = [tuple(map(int, prompt)) for prompt in prompts]
        self._validate_lengths(prompt_tuples, max_new_tokens)
        criteria = StopCriteria(
            self._tokenizer,
            self.end_token_ids,
            max_new_tokens=max_new_tokens,
            stop=stop,
            continues_prompt=self._is_causal,
        )
        continuations = {
            prompt: Continuation(prompt, criteria, partial(on_progress, count))
            for prompt, count in Counter(prompt_tuples).items()
        }
        while pending := [item for item in continuations.values() if not item.generation]:
            for continuation in pending:
                continuation.restart()
            try:
                with disable_mixed_precision(self.device), retain_freed_memory():
                    self._backend.complete(pending)
            except torch.OutOfMemoryError as error:
                self._backend.batch_limit.halve(error)
        return [generation for prompt in prompt_tuples if (generation := continuations[prompt].generation)]

    def _validate_lengths(self, prompts: Sequence[tuple[int, ...]], max_new_tokens: int) -> None:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        max_length = self.get_max_prompt_length(max_new_tokens)
        for index, prompt in enumerate(prompts):
            if not 0 < len(prompt) <= max_length:
                raise InputError(
                    f"Prompt {index} has {len(prompt):,} tokens. With max_new_tokens={max_new_tokens:,}, "
                    f"the model takes 1 to {max_length:,}."
                )


def _get_backend_builder(
    model: Any, device: torch.device, precision: Precision
) -> Callable[[], GenerationBackend] | None:
    """Return a function that builds the model's optimized backend, or None if it has none."""
    if specs := get_seq2seq_specs(model):
        return partial(Seq2SeqGenerationBackend, specs, get_decoder_start_id(model), device, precision)
    if supports_prefix_tree(model):
        return partial(CausalGenerationBackend, model, device, precision)
    return None
