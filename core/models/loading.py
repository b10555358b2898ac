"""Loading weights with transformers. No code from a model's files is run, and no object is unpickled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

lazy import torch
lazy import transformers
lazy from transformers.utils import logging

from ..errors import FactlabError, ModelError, summarize_error
from ..io.hub import describe_hub_failure, summarize_hub_retries
from ..logs import get_logger
from .adapters import ADAPTER_CONFIG, AdapterMismatchError, PeftAdapter, copy_common_weights
from .devices import get_gpu_budgets
from .files import ModelFiles
from .kinds import get_head_name, get_model_kind
from .precision import is_quantized, resolve_device
from .quantization import get_quantization_config, require_quantization_backend
from .stored_dtype import disable_weight_casts, upcast_all_but_matrices

logger = get_logger(__name__)

type BaseLoader = Callable[[str, dict[str, Any]], tuple[Any, list[str]]]  # takes a head and config overrides

# The heads with which an adapter may have been trained, besides the language model's. "" is no head.
_ADAPTER_HEADS = (
    "ForSequenceClassification",
    "ForQuestionAnswering",
    "",
    "ForTokenClassification",
    "ForMultipleChoice",
    "ForPreTraining",
)


def supports_head(config: Any, head: str) -> bool:
    """Return whether transformers' class `AutoModel{head}` accepts `config`."""
    return type(config) in getattr(transformers, f"AutoModel{head}")._model_mapping


def load_weights(
    files: ModelFiles, head: str, config_overrides: dict[str, Any], label: str, inference_device: str | None
) -> tuple[Any, list[str]]:
    """Return a model with any adapter merged, and the names of its randomly initialized weights.

    Args:
        inference_device: None for an fp32 model. With a `--device`, 16-bit matrices stay memory-mapped in
            their stored dtype, and a quantized checkpoint loads onto that device.
    """
    if quantization := get_quantization_config(files.load_config()):
        with require_quantization_backend(quantization, label):
            return _load_quantized_model(files, head, config_overrides, label, inference_device)
    load_base = partial(_load_base_model if inference_device is None else _map_base_model, files)
    if files.adapter is None:
        return load_base(head, config_overrides)
    merged_model, merged_head, random_names = _merge_adapter(files, files.adapter, head, label, load_base)
    if merged_head == head and not (config_overrides or random_names):
        return merged_model, []
    if not getattr(merged_model.config, "tie_word_embeddings", True):  # merging may have untied them
        config_overrides = config_overrides | {"tie_word_embeddings": False}
    model, missing_names = load_base(head, config_overrides)
    copied_names = copy_common_weights(merged_model, model, exclude=random_names)
    return model, [name for name in missing_names if name not in copied_names]


def _merge_adapter(
    files: ModelFiles, adapter: PeftAdapter, preferred_head: str, label: str, load_base: BaseLoader
) -> tuple[Any, str, list[str]]:
    """Merge `adapter` under the head that it was trained with, which its tensor names reflect.

    Returns:
        The merged model, that head, and the names of the weights that are in neither file.
    """
    config = files.load_config()
    language_head = get_head_name(get_model_kind(config) or "masked", config)
    mismatches = []
    for head in dict.fromkeys([preferred_head, language_head, *_ADAPTER_HEADS]):
        if head != preferred_head and not supports_head(config, head):
            continue
        # Seeded because peft repeats initializations such as PiSSA's on loading.
        with use_seed(0), handle_load_errors(f"Cannot merge the adapter of {label}"):
            model, random_names = load_base(head, {})
            try:
                adapter_names = adapter.merge_into(model)
            except AdapterMismatchError as error:
                logger.debug(f"The adapter does not fit {type(model).__name__}: {error}")
                mismatches.append(error)
                continue
        return model, head, [name for name in random_names if name not in adapter_names]
    raise ModelError(
        f"The adapter of {label} does not fit the model in {files.base.location} "
        f"({summarize_error(mismatches[0])}). Use it with the base model that it was trained on."
    ) from mismatches[0]


def _load_quantized_model(
    files: ModelFiles, head: str, config_overrides: dict[str, Any], label: str, device_name: str | None
) -> tuple[Any, list[str]]:
    if files.adapter:
        raise ModelError(
            f"The adapter of {label} cannot be merged into the quantized weights of {files.base.location}. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the unquantized model."
        )
    device_options: dict[str, Any] = {}
    if device_name is not None:
        budgets = get_gpu_budgets(
            device_name, sum(path.stat().st_size for path in files.fetch_weight_paths())
        )
        device_options = {
            "device_map": "sequential" if budgets else resolve_device(device_name),
            "max_memory": budgets,
        }
    model, random_names = _load_base_model(files, head, config_overrides | device_options)
    if device_name is None and is_quantized(model):  # some methods dequantize on loading
        raise ModelError(
            f"{label} is quantized, and this command needs fp32 weights. Pass the unquantized checkpoint."
        )
    return model, random_names


def _map_base_model(files: ModelFiles, head: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    with disable_weight_casts():
        model, random_names = _load_base_model(files, head, options)
    upcast_all_but_matrices(model)
    return model, random_names


def _load_base_model(files: ModelFiles, head: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    model, report = files.load_base_model(
        getattr(transformers, f"AutoModel{head}"),
        dtype=torch.float32,
        attn_implementation="eager",  # a config may otherwise name a kernel to download and run
        ignore_mismatched_sizes=True,  # so that they are listed
        output_loading_info=True,
        **options,
    )
    random_names = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    logger.debug(f"Loaded {files.base.location} as {type(model).__name__}; not in its files: {random_names}")
    return model, random_names


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and its progress bars for weights. The Hub's download bars stay."""
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(
        lambda create_bar, args, options: create_bar(*args, **(options | {"disable": True}))
    )
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Initialize weights on the CPU from `seed`, so that every device starts from the same values."""
    with torch.random.fork_rng([]), torch.device("cpu"), silence_transformers():
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def handle_load_errors(problem: str, hint: str = "") -> Iterator[None]:
    """Convert transformers' errors for invalid files and failed requests to `ModelError`.

    Its message is `problem`, the cause, and `hint`.
    """
    try:
        with silence_transformers(), summarize_hub_retries():
            yield
    except FactlabError:
        raise
    except Exception as error:
        if hub_failure := describe_hub_failure(error):
            raise ModelError(f"{problem}: {hub_failure}{hint}") from error
        raise ModelError(f"{problem} ({summarize_error(error)}).{hint}") from error
