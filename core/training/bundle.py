"""The modules and the tokenizer that a job trains and saves together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy from safetensors.torch import load_model, save_model

from ..models.layout import WEIGHTS_FILE


@dataclass(frozen=True)
class ModelBundle:
    """A model, its tokenizer, and any modules that are trained with it.

    Attributes:
        auxiliary_modules: Modules such as ELECTRA's generator, by the subdirectory in which each is saved.
            They may share parameters with `model`.
        unused_tensors: Tensors of the source checkpoint for which `model` has no module, such as a pooler.
            They are saved with the final model, because fine-tuning uses them.
    """

    model: Any
    tokenizer: Any
    auxiliary_modules: Mapping[str, Any] = field(default_factory=dict)
    unused_tensors: Mapping[str, Any] = field(default_factory=dict)

    @property
    def modules(self) -> dict[str, Any]:
        """Every module by its subdirectory, which is "" for `model`."""
        return {"": self.model, **self.auxiliary_modules}

    def get_named_parameters(self) -> dict[str, Any]:
        """Return the parameters of all modules. A shared parameter appears once, under its first name."""
        parameters_by_id: dict[int, tuple[str, Any]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix):
                parameters_by_id.setdefault(id(parameter), (name, parameter))
        return dict(parameters_by_id.values())

    def to(self, device: Any) -> ModelBundle:
        for module in self.modules.values():
            module.to(device)
        return self

    def save(self, directory: Path, *, is_checkpoint: bool = False) -> None:
        """Save each module. In a checkpoint, each is one file of exactly its tensors, as `restore` needs."""
        for subdirectory, module in self.modules.items():
            module_directory = directory / subdirectory
            module_directory.mkdir(exist_ok=True)
            if not hasattr(module, "save_pretrained"):
                save_model(module, str(module_directory / WEIGHTS_FILE))
                continue
            self.tokenizer.save_pretrained(module_directory)
            if is_checkpoint:
                module.save_pretrained(module_directory, save_original_format=False, max_shard_size=2**62)
            elif module is self.model and self.unused_tensors:
                state_dict = {**self.unused_tensors, **module.state_dict()}
                module.save_pretrained(module_directory, state_dict=state_dict)
            else:
                module.save_pretrained(module_directory)

    def restore(self, directory: Path) -> None:
        """Load the checkpoint in `directory` into the modules, in place."""
        for subdirectory, module in self.modules.items():
            load_model(module, directory / subdirectory / WEIGHTS_FILE)
