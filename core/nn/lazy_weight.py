"""Weights that are converted to their dtype and device at each use, so that no copy of a model exists."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .weight_chunks import convert_chunk, select_matmul_device, split_weight_rows

# These stay lazy, so that selecting one expert of a mixture does not convert all of them.
_LAZY_VIEW_OPERATIONS = {
    getattr(torch.ops.aten, name)
    for name in ("alias", "detach", "permute", "select", "slice", "t", "transpose", "unsqueeze")
}
_GET_DATA = cast(Any, Tensor.data).__get__


class LazyWeight(Tensor):
    """A tensor without storage. Each operation on it converts the result of `load_stored`.

    `layout` has its shape and strides. An embedding converts only the rows that it selects, and a linear
    layer a chunk of rows at a time. An in-place operation makes a private copy first.
    """

    load_stored: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, load_stored: Callable[[], Tensor], layout: Tensor, device: torch.device, dtype: torch.dtype
    ) -> LazyWeight:
        weight = Tensor._make_wrapper_subclass(cls, layout.shape, layout.stride(), dtype=dtype, device=device)
        weight.load_stored = load_stored
        return weight

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach()

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        if function == _GET_DATA:  # a write to `data` must reach this weight
            return arguments[0]
        with torch._C.DisableTorchFunctionSubclass():
            if function in (F.embedding, F.linear) and len(arguments) > 1 and isinstance(arguments[1], cls):
                function = _embed_tokens if function is F.embedding else _apply_linear
            return function(*arguments, **keywords or {})

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        first = arguments[0]
        if operation.is_view and isinstance(first, cls):
            with torch.inference_mode(first.is_inference()):  # a view shares its base's version counter
                if operation.overloadpacket in _LAZY_VIEW_OPERATIONS:
                    return first._create_view(lambda tensor: operation(tensor, *arguments[1:], **keywords))
                return operation(first._convert(), *arguments[1:], **keywords)
        is_written = isinstance(first, cls) and operation._schema.arguments[0].is_write
        if is_written:
            first._copy_on_write()
        arguments, keywords = tree_map_only(cls, cls._convert, (arguments, keywords))
        result = operation(*arguments, **keywords)
        return first if is_written else result

    def _convert(self) -> Tensor:
        return self.load_stored().to(self.device).to(self.dtype)

    def _create_view(self, apply_view: Callable[[Tensor], Tensor]) -> Tensor:
        layout = apply_view(torch.empty_strided(self.shape, self.stride(), device="meta"))
        return LazyWeight(lambda: apply_view(self.load_stored()), layout, self.device, self.dtype)

    def _copy_on_write(self) -> None:
        if self._is_view():
            raise RuntimeError("Cannot modify a view of a weight that is converted at each use.")
        private_copy = self.load_stored().to(self.device, self.dtype, copy=True)
        self.load_stored = lambda: private_copy


def load_stored(weight: Tensor) -> Tensor:
    """Return the tensor that holds the values of `weight`, in its stored dtype and on its stored device."""
    return weight.load_stored() if isinstance(weight, LazyWeight) else weight


def move_weight(weight: Tensor, device: torch.device) -> Tensor:
    """Return `weight` on `device`, detached and in its dtype. A `LazyWeight` stays where it is stored."""
    if isinstance(weight, LazyWeight):
        return LazyWeight(weight.load_stored, weight, device, weight.dtype)
    return weight.detach().to(device)


def upcast_weight(weight: Tensor, device: torch.device) -> Tensor:
    """Return `weight` in fp32 on `device`. A matrix that is stored otherwise becomes a `LazyWeight`."""
    weight = move_weight(weight, device)
    if not weight.is_floating_point():
        return weight
    if weight.ndim < 2 or (weight.dtype == torch.float32 and not isinstance(weight, LazyWeight)):
        return load_stored(weight).to(device, torch.float32)
    return LazyWeight(lambda: load_stored(weight), weight, device, torch.float32)


def _embed_tokens(ids: Tensor, weight: LazyWeight, *options: Any, **keyword_options: Any) -> Tensor:
    stored = weight.load_stored()
    rows = F.embedding(ids.to(stored.device), stored, *options, **keyword_options)
    return rows.to(weight.device, weight.dtype)


def _apply_linear(x: Tensor, weight: LazyWeight, bias: Tensor | None = None) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():  # autograd would save the temporary chunks
        return F.linear(x, weight, bias)
    stored = weight.load_stored()
    device = select_matmul_device(x, stored)
    inputs = x.to(device)
    output = inputs.new_empty(*x.shape[:-1], len(stored))
    for rows in split_weight_rows(len(stored), stored.shape[1], device):
        chunk_bias = None if bias is None else bias[rows].to(device)
        chunk = convert_chunk([stored[rows]], device, weight.dtype, is_temporary=True)
        output[..., rows] = F.linear(inputs, chunk, chunk_bias)
    return output.to(x.device)
