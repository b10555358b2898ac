"""AdamW on the sum of all ranks' gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..distributed import DistributedContext
from .config import OptimizerConfig


class Optimizer:
    """Reduces, clips and applies the gradients of the trainable `parameters`.

    Attributes:
        state: AdamW's tensors by `PARAMETER.KEY`. They are allocated before the first update, so that a
            checkpoint can be loaded into them in place.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], config: OptimizerConfig, distributed: DistributedContext
    ) -> None:
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._parameters = list(trainable.values())
        self._max_gradient_norm = config.clip
        self._distributed = distributed
        # A pytorch_model.bin may hold transposed views. Fused AdamW pairs elements by memory offset, so it
        # would apply the wrong gradients to them, and safetensors would reject their moments.
        for parameter in self._parameters:
            parameter.data = parameter.data.contiguous()
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        self._adamw = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": config.weight_decay},
                {"params": vectors, "weight_decay": 0.0},
            ],
            fused=True,
        )
        self.state: dict[str, Tensor] = {}
        for name, parameter in trainable.items():
            parameter_state = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": parameter.new_zeros(()),
            }
            self._adamw.state[parameter] = parameter_state
            self.state |= {f"{name}.{key}": tensor for key, tensor in parameter_state.items()}

    def update(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Apply and clear the gradients of `loss`, which is this rank's part of the step's loss.

        Returns:
            [2]: the loss summed over ranks and the gradient norm before clipping, still on the device.
        """
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for parameter in self._parameters
        ]
        if self._distributed.world_size > 1:
            gradients, loss = self._all_reduce(gradients, loss)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        gradient_norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self._max_gradient_norm:
            nn.utils.clip_grads_with_norm_(
                self._parameters, self._max_gradient_norm, gradient_norm, foreach=True
            )
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        self.zero_grad()
        return torch.stack([loss, gradient_norm])

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def has_finite_parameters(self) -> bool:
        # A sum is finite only if all of its terms are.
        sums = torch.stack([parameter.detach().sum() for parameter in self._parameters])
        return bool(sums.isfinite().all())

    def _all_reduce(self, gradients: list[Tensor], loss: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return `gradients` and `loss` summed over the ranks, in a single collective call."""
        buffer = torch.cat([*(gradient.flatten() for gradient in gradients), loss[None]])
        self._distributed.all_reduce_sum(buffer)
        chunks = buffer[:-1].split([parameter.numel() for parameter in self._parameters])
        sums = [chunk.view_as(parameter) for chunk, parameter in zip(chunks, self._parameters, strict=True)]
        return sums, buffer[-1]
