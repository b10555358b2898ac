"""The model under search, with frozen weights: its logits, hidden states and gradients at the triggers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.backends.base import OPTIMIZED_PATH
from ...core.backends.checks.inputs import build_check_sequences
from ...core.backends.checks.self_check import SelfCheck, compute_mean_norm
from ...core.backends.memory import BatchLimit, require_weight_memory
from ...core.backends.predictor import Predictor, check_finite
from ...core.backends.trainable import BackendMode, EncoderTrainingBackend
from ...core.distributed import get_distributed_context
from ...core.models.context_length import get_max_tokens
from ...core.models.precision import Precision, resolve_precision
from ...core.nn.families import get_encoder_spec
from ...core.nn.packing import to_device
from ...core.system import ceil_div
from ...core.terminal import ProgressCallback
from ...core.tokenization.cloze import Prompt
from ...core.tokenization.encoding import get_all_special_ids
from ...core.tokenization.trigger_templates import EncodedTemplate
from ..model_handle import ModelHandle
from ..shards import Shard, compute_shards
from .objectives import SearchObjective

# Independent of the number of ranks, because batching affects rounding, and so the course of a search.
CPU_SHARD_PROMPTS = 128
GPU_SHARD_PROMPTS = 1024


@dataclass(frozen=True)
class LabeledExamples:
    inputs: list[EncodedTemplate]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def select(self, indices: Sequence[int] | np.ndarray) -> LabeledExamples:
        return LabeledExamples([self.inputs[index] for index in indices], self.labels[indices])


class _PackedPrompts(NamedTuple):
    ids: np.ndarray  # of all prompts, concatenated
    lengths: np.ndarray
    target_positions: np.ndarray  # each prompt's prediction slot, as an index into `ids`


class FrozenModel:
    """Wraps a masked model. One that the caller holds in memory is copied, not modified.

    Attributes:
        module: The transformers model, in fp32 on `device`.
        path: The provenance's name of the backend: "tuned" (optimized) or "plain" (reference).
        is_regular_token: By id, whether an embedding belongs to a token that is not special.
    """

    def __init__(self, handle: ModelHandle, precision: Precision) -> None:
        self.tokenizer = handle.tokenizer
        self.device = handle.device
        self.distributed = get_distributed_context()
        module = handle.load_model()
        with require_weight_memory(self.device):
            if handle.source.in_memory:
                module = copy.deepcopy(module)
            self.module = module.to(self.device, torch.float32).requires_grad_(False).eval()
        self.max_tokens = get_max_tokens(module, self.tokenizer)
        self.input_embeddings: Tensor = module.get_input_embeddings().weight
        self.is_regular_token = _find_regular_tokens(self.tokenizer, len(self.input_embeddings))

        precision = resolve_precision(precision, self.device)
        self.precision: Precision = precision if get_encoder_spec(module) else "fp32"  # as in `Predictor`
        self._backend = EncoderTrainingBackend(
            self.module, self.tokenizer, self.precision, allows_padding=False
        )
        self.path = self._backend.path
        self.fallback_reason: str | None = None
        self._batch_limit = BatchLimit(self._backend.max_micro_batch_tokens, self.device)
        self._predictor: Predictor | None = None
        self._predictor_token_ids: list[int] | None = None

        # Both self-checks run now: a fallback changes `precision`, which is part of a search's resume key.
        if self._is_optimized:
            self._check_gradient()
        if self._is_optimized:
            self._get_predictor(None)

    def compute_logits(
        self, prompts: Sequence[Prompt], token_ids: list[int] | None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield each batch's indices into `prompts`, and its logits for `token_ids` (None for all tokens)."""
        return self._get_predictor(token_ids).compute_logits(prompts)

    def reduce_logits(
        self,
        prompts: Sequence[Prompt],
        token_ids: list[int] | None,
        reduce: Callable[[np.ndarray, Tensor], Tensor],
        width: int,
    ) -> Tensor:
        """Return `reduce(indices, logits)` for all `prompts`: [prompts, width] on the CPU of every rank.

        Raises:
            ModelError: If a value is NaN or infinite.
        """
        self._get_predictor(token_ids)
        self.distributed.check_same_values({"precision": self.precision, "path": self.path}, "backends")

        def reduce_shard(indices: np.ndarray, _on_progress: ProgressCallback) -> np.ndarray:
            values = torch.empty(len(indices), width, device=self.device)
            for rows, logits in self.compute_logits([prompts[index] for index in indices], token_ids):
                values[to_device(rows, self.device)] = reduce(indices[rows], logits).to(values.dtype)
            return check_finite(values).cpu().numpy()

        max_count = CPU_SHARD_PROMPTS if self.device.type == "cpu" else GPU_SHARD_PROMPTS
        groups = _split_prompts(prompts, max_count)
        lengths = np.array([len(prompt.ids) for prompt in prompts])
        shards = [Shard(int(lengths[group].sum()), partial(reduce_shard, group)) for group in groups]
        all_values = torch.empty(len(prompts), width)
        for group, values in zip(groups, compute_shards(shards, self.distributed), strict=True):
            all_values[group] = torch.from_numpy(values)
        return all_values

    def score_triggers(
        self, trigger_sets: Sequence[Sequence[int]], examples: LabeledExamples, objective: SearchObjective
    ) -> np.ndarray:
        """Return the objective's scores [trigger sets, examples, 2]."""
        prompts = [encoded.build_prompt(triggers) for triggers in trigger_sets for encoded in examples.inputs]
        labels = np.tile(examples.labels, len(trigger_sets))

        def compute_scores(indices: np.ndarray, logits: Tensor) -> Tensor:
            return objective.compute_scores(logits, to_device(labels[indices], self.device))

        scores = self.reduce_logits(prompts, objective.token_ids, compute_scores, 2)
        return scores.double().numpy().reshape(len(trigger_sets), len(examples), 2)

    @torch.enable_grad()
    def compute_trigger_gradient(
        self, triggers: Sequence[int], examples: LabeledExamples, objective: SearchObjective
    ) -> Tensor:
        """Return the gradient [triggers, width] of the mean loss with respect to the triggers' embeddings."""
        # Zeros that are added to the input embeddings. The last row is for every token that is not a trigger.
        offsets = self._create_offsets(len(triggers) + 1)

        def accumulate_gradient(indices: np.ndarray, batch: _PackedPrompts) -> None:
            trigger_positions = np.array([examples.inputs[index].trigger_positions for index in indices])
            prompt_starts = batch.lengths.cumsum() - batch.lengths
            offset_rows = np.full(len(batch.ids), len(triggers))
            offset_rows[trigger_positions + prompt_starts[:, None]] = np.arange(len(triggers))
            # A matrix product, because the backward pass of indexing sums in a nondeterministic order.
            one_hot = to_device(np.eye(len(offsets), dtype=np.float32)[offset_rows], self.device)
            outputs = self._run_backend(batch, one_hot @ offsets)
            head = self._backend.output_head
            logits = head.compute_logits(outputs) if head else outputs
            objective.compute_losses(
                logits, to_device(examples.labels[indices], self.device)
            ).sum().backward()

        # `offsets` is the only leaf and is reached last, so a batch that runs out of memory adds nothing.
        self._run_batches(
            [encoded.build_prompt(triggers) for encoded in examples.inputs], accumulate_gradient
        )
        assert offsets.grad is not None
        return check_finite(offsets.grad[:-1] / len(examples))

    @torch.no_grad()
    def compute_hidden_states(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output layer's input [prompts, width] at the prediction slots, its weight and bias."""
        output_layer = self.module.get_output_embeddings()
        embeddings = self.input_embeddings if output_layer is None else output_layer.weight
        bias = getattr(output_layer, "bias", None)
        if bias is None:
            bias = embeddings.new_zeros(len(embeddings))
        # The reference backend returns only logits. They are linear in the states, so they can be inverted.
        pseudoinverse = None if self._backend.output_head else torch.linalg.pinv(embeddings).T
        states = embeddings.new_empty(len(prompts), embeddings.shape[1])

        def store_states(indices: np.ndarray, batch: _PackedPrompts) -> None:
            outputs = self._run_backend(batch)
            states[indices] = outputs if pseudoinverse is None else (outputs - bias) @ pseudoinverse

        self._run_batches(prompts, store_states)
        return check_finite(states), embeddings, bias

    @property
    def _is_optimized(self) -> bool:
        return self.path == OPTIMIZED_PATH

    def _get_predictor(self, token_ids: list[int] | None) -> Predictor:
        if self._predictor is None or self._predictor_token_ids != token_ids:
            self._predictor = None  # frees its copy of the weights before the next is allocated
            self._predictor = Predictor(
                self.module,
                self.tokenizer,
                device=self.device,
                precision=self.precision,
                token_ids=token_ids,
                use_reference=not self._is_optimized,
            )
            self._predictor_token_ids = token_ids
            if self._predictor.fallback_reason:
                self._fall_back(self._predictor.fallback_reason)
        return self._predictor

    def _fall_back(self, reason: str) -> None:
        self._backend.fall_back(reason)
        self.path = self._backend.path
        self.precision = self._backend.precision
        self.fallback_reason = reason

    def _check_gradient(self) -> None:
        """Compare the optimized backend with the reference one, and fall back to that if they differ."""
        check = SelfCheck("input gradient", [self.module], self.device, self.precision)

        @torch.enable_grad()
        def compute_outputs(mode: BackendMode) -> tuple[Tensor, Tensor]:
            """Return the states, and a fixed projection's gradient with respect to the word embeddings."""
            sequences, compared_indices = build_check_sequences(self.module, self.tokenizer)
            prompts = [Prompt(sequences[index], len(sequences[index]) // 2) for index in compared_indices]
            batch = _pack_prompts(prompts)
            offsets = self._create_offsets(len(batch.ids))
            self._backend.set_mode(mode)
            states = self._run_backend(batch, offsets)
            projection = np.random.default_rng(0).standard_normal(states.shape, np.float32)
            (gradient,) = torch.autograd.grad(states, offsets, to_device(projection, self.device))
            return states.detach(), gradient.flatten()

        def compare_outputs(_backend: EncoderTrainingBackend, expected: tuple[Tensor, Tensor]) -> None:
            states, gradient = compute_outputs("optimized")
            check.require_states_close(states, expected[0])
            check.require_close("gradients", gradient, expected[1], compute_mean_norm(expected[1]))

        check.build_verified(lambda: self._backend, lambda: compute_outputs("reference"), compare_outputs)
        self._backend.set_mode("optimized")
        if check.fallback_reason:
            self._fall_back(check.fallback_reason)

    def _create_offsets(self, row_count: int) -> Tensor:
        return self.input_embeddings.new_zeros(row_count, self.input_embeddings.shape[1]).requires_grad_()

    def _run_backend(self, batch: _PackedPrompts, offsets: Tensor | None = None) -> Tensor:
        """Return a row for each prompt: its hidden state, or its logits if the backend has no output head."""
        return self._backend(*batch, training=False, embedding_offsets=offsets)[: len(batch.lengths)]

    def _run_batches(
        self, prompts: Sequence[Prompt], run_batch: Callable[[np.ndarray, _PackedPrompts], None]
    ) -> None:
        """Call `run_batch` with each batch's indices into `prompts` and its packed prompts, longest first."""
        order = np.argsort([-len(prompt.ids) for prompt in prompts], kind="stable")

        def run_span(span: slice) -> None:
            run_batch(order[span], _pack_prompts([prompts[index] for index in order[span]]))

        self._batch_limit.run_batches([len(prompts[index].ids) for index in order], run_span)


def _find_regular_tokens(tokenizer: Any, embedding_count: int) -> np.ndarray:
    ids = np.array(sorted(set(tokenizer.get_vocab().values()) - get_all_special_ids(tokenizer)))
    is_regular = np.zeros(embedding_count, bool)
    is_regular[ids[ids < embedding_count]] = True
    return is_regular


def _split_prompts(prompts: Sequence[Prompt], max_count: int) -> list[np.ndarray]:
    """Return groups of indices into `prompts`, each with at most `max_count` distinct ones of similar length.

    Equal prompts share a group, so that they are computed once and their scores tie exactly.
    """
    indices_by_prompt: dict[Prompt, list[int]] = {}
    for index, prompt in enumerate(prompts):
        indices_by_prompt.setdefault(prompt, []).append(index)
    ordered = sorted(indices_by_prompt, key=lambda prompt: (len(prompt.ids), prompt))
    if not ordered:
        return []
    return [
        np.array([index for row in rows for index in indices_by_prompt[ordered[row]]])
        for rows in np.array_split(np.arange(len(ordered)), ceil_div(len(ordered), max_count))
    ]


def _pack_prompts(prompts: Sequence[Prompt]) -> _PackedPrompts:
    lengths = np.array([len(prompt.ids) for prompt in prompts])
    ids = np.fromiter(chain.from_iterable(prompt.ids for prompt in prompts), np.int64)
    return _PackedPrompts(ids, lengths, lengths.cumsum() - lengths + [prompt.position for prompt in prompts])
