"""The output layer fused with cross-entropy, so that only one chunk of the logits is in memory at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.precision import Precision
from ..system import ceil_div
from .linear import get_matmul_dtype
from .specs import Linear

# Logits per chunk. Chunks are large, since each reads the entire weight and adds to its entire gradient.
CPU_CHUNK_LOGITS = 2**25
GPU_CHUNK_LOGITS = 2**29
_GPU_COLUMN_MULTIPLE = 64  # the fast matmul kernels cannot take, for example, 30,522 columns

# (logits [rows, vocabulary], targets [rows]) -> (losses [rows], probabilities [rows, vocabulary])
SoftmaxLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class OutputHead:
    """A trainable output layer. `states` are [rows, width]; the other tensor arguments are [rows]."""

    def __init__(self, layer: Linear, precision: Precision, *, compiled: bool = False) -> None:
        self._layer = layer
        self._dtype = get_matmul_dtype(precision)
        self._is_compiled = compiled

    @cached_property
    def _softmax_loss(self) -> SoftmaxLoss:
        return _compile_softmax_loss() if self._is_compiled else _compute_softmax_loss

    def compute_logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self._layer.weight, self._layer.bias)

    def compute_cross_entropy(self, states: Tensor, targets: Tensor, loss_weights: Tensor) -> Tensor:
        """Return the sum of the rows' cross-entropies, weighted by `loss_weights`."""
        return self._compute_fused_loss(states, targets, loss_weights, self._softmax_loss)

    def compute_loss_and_samples(
        self, states: Tensor, targets: Tensor, loss_weights: Tensor, uniform_draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `compute_cross_entropy`'s loss, and a token id per row, sampled at its draw in [0, 1)."""
        samples: list[Tensor] = []

        def compute_loss_and_sample(logits: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor]:
            losses, probabilities = self._softmax_loss(logits, chunk_targets)
            start = sum(map(len, samples))
            chunk_draws = uniform_draws[start : start + len(logits)]
            samples.append(_sample_tokens(probabilities[:, : len(self._layer.weight)], chunk_draws))
            return losses, probabilities

        loss = self._compute_fused_loss(states, targets, loss_weights, compute_loss_and_sample)
        return loss, torch.cat(samples)

    def _compute_fused_loss(
        self, states: Tensor, targets: Tensor, loss_weights: Tensor, softmax_loss: SoftmaxLoss
    ) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return _FusedCrossEntropy.apply(
            states, weight, bias, targets, loss_weights, self._dtype, softmax_loss, torch.is_grad_enabled()
        )


class ReferenceOutputHead(OutputHead):
    """Computes the same outputs with torch's cross-entropy and autograd, in fp32."""

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer, "fp32")

    def compute_cross_entropy(self, states: Tensor, targets: Tensor, loss_weights: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_logits(states), targets, reduction="none") @ loss_weights

    def compute_loss_and_samples(
        self, states: Tensor, targets: Tensor, loss_weights: Tensor, uniform_draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            samples = _sample_tokens(self.compute_logits(states).softmax(1), uniform_draws)
        return self.compute_cross_entropy(states, targets, loss_weights), samples


def _sample_tokens(probabilities: Tensor, uniform_draws: Tensor) -> Tensor:
    """Sample a column of each row by inverting its cumulative distribution."""
    cumulative = probabilities.cumsum(1, dtype=torch.float32)
    token_ids = torch.searchsorted(cumulative, uniform_draws[:, None] * cumulative[:, -1:], right=True)
    return token_ids[:, 0].clamp(max=cumulative.shape[1] - 1)


def _compute_softmax_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's loss and probabilities. If `logits` is fp32, it is overwritten."""
    buffer = logits.float()
    torch.log_softmax(buffer, 1, out=buffer)
    losses = -buffer.gather(1, targets[:, None])[:, 0]
    return losses, buffer.exp_().to(logits.dtype)


def _compile_softmax_loss() -> SoftmaxLoss:
    compiled_function = torch.compile(_compute_softmax_loss)

    def compute_softmax_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        for tensor in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled_function(logits, targets)

    return compute_softmax_loss


class _FusedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are in memory."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        loss_weights: Tensor,
        dtype: torch.dtype,
        softmax_loss: SoftmaxLoss,
        needs_gradients: bool,
    ) -> Tensor:
        ctx.weight = weight
        vocabulary_size = len(weight)
        weight, bias = weight.to(dtype), bias.to(dtype)
        if not weight.is_cpu and vocabulary_size % 8:
            padding = -vocabulary_size % _GPU_COLUMN_MULTIPLE
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = F.pad(bias, (0, padding), value=-torch.inf)
        max_logits = CPU_CHUNK_LOGITS if weight.is_cpu else GPU_CHUNK_LOGITS
        chunk_count = max(1, ceil_div(len(states) * vocabulary_size, max_logits))
        chunks = (tensor.tensor_split(chunk_count) for tensor in (states, targets, loss_weights))

        loss = states.new_zeros(())
        grad_state_chunks = []
        grad_weight = None
        grad_bias: Any = 0
        for chunk_states, chunk_targets, row_weights in zip(*chunks, strict=True):
            losses, grad_logits = softmax_loss(F.linear(chunk_states.to(dtype), weight, bias), chunk_targets)
            loss += losses @ row_weights
            if needs_gradients:
                # The gradient is p, and p - 1 at the target. That comes from the loss, since p is rounded.
                grad_logits.scatter_(1, chunk_targets[:, None], (-losses).expm1()[:, None].to(dtype))
                grad_state_chunks.append((grad_logits @ weight) * row_weights[:, None])
                grad_weight = _accumulate_matmul(
                    grad_weight, grad_logits.T, (chunk_states * row_weights[:, None]).to(dtype)
                )
                grad_bias += (row_weights.to(dtype) @ grad_logits).float()
            del grad_logits  # before the next chunk's logits are allocated
        if grad_weight is not None:
            grad_states = torch.cat(grad_state_chunks)
            ctx.gradients = grad_states, grad_weight[:vocabulary_size], grad_bias[:vocabulary_size]
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        grad_states, grad_weight, grad_bias = (gradient.mul_(grad_loss) for gradient in gradients)
        # Accumulate in place: autograd would hold this gradient to the end, and copy it to add that of a
        # tied embedding.
        weight = ctx.weight
        if weight.requires_grad:
            weight.grad = grad_weight if weight.grad is None else weight.grad.to_dense().add_(grad_weight)
        return grad_states, None, grad_bias, None, None, None, None, None


def _accumulate_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Return `total + left @ right` in fp32, updating `total` in place."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
