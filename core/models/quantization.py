"""Quantized checkpoints, which transformers loads through a backend such as bitsandbytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from transformers.quantizers.auto import AutoHfQuantizer

from ..errors import ModelError, summarize_error


def get_quantization_config(config: Any) -> Any:
    """Return the quantization settings in a model's `config`, or None."""
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


@contextmanager
def require_quantization_backend(settings: dict[str, Any], label: str) -> Iterator[None]:
    """Raise `ModelError` if the method in `settings` is unknown, or if loading lacks its package."""
    method = settings.get("quant_method", "bitsandbytes")
    # transformers would ignore an unknown method, and load the integers without their scales.
    if not AutoHfQuantizer.supports_quant_method(settings):
        raise ModelError(
            f"{label} is quantized with {method!r}, which transformers cannot load. "
            "Pass the unquantized checkpoint."
        )
    try:
        yield
    except ImportError as error:
        raise ModelError(
            f"{label} is quantized with {method!r}, whose package is missing ({summarize_error(error)}). "
            "Install it, or pass the unquantized checkpoint."
        ) from error
