"""Weight sharing between modules."""

from typing import Any


def share_weights(module: Any, source_module: Any) -> Any:
    """Replace each parameter of `module` with that of the same name in `source_module`, and return `module`.

    Parameters that are tied in `source_module` become tied in `module`.
    """
    parameter_names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    for name, parameter in source_module.named_parameters(remove_duplicate=False):
        if name in parameter_names:
            submodule_name, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(submodule_name), attribute, parameter)
    return module


def rebuild_model(model: Any, config: Any) -> Any:
    """Return a model built from `config` that has the class and shares the weights of `model`."""
    new_model = share_weights(type(model)(config).float(), model)
    new_model.load_state_dict(model.state_dict())  # for the buffers
    return new_model
