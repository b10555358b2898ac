"""Supervised tasks in pretraining: heads on a shared encoder (MT-DNN, Liu et al. 2019), or text-to-text."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..core.distributed import DistributedContext
from ..core.models.loading import use_seed
from ..core.models.precision import Precision
from ..core.models.source import ModelSource
from ..core.training.bundle import ModelBundle
from ..probes.finetune.formats.base import AnyTrainableFormat, TokenizationConfig
from ..probes.finetune.formats.head import HeadFormat, get_head_directory_name
from ..probes.finetune.formats.registry import select_trainable_format
from ..probes.finetune.steps import TaskStepSource
from ..probes.finetune.tasks.base import FinetuneTask
from .sharing import share_weights


class TaskData:
    """A task's tokenized training examples and the model that is trained on them.

    Attributes:
        size: The number of training sequences.
        identity: Describes the data and its encoding, for the run's settings.
        auxiliary_modules: The task's head by the name of its directory; empty for a text-to-text task.
    """

    def __init__(
        self, task_format: AnyTrainableFormat, model: Any, bundle: ModelBundle, batch_size: int, seed: int
    ) -> None:
        task = task_format.task
        tokenization = TokenizationConfig.from_model(model, bundle.tokenizer, task.recipe.length, "The model")
        task_format.validate(model.config, tokenization)
        self._task_format = task_format
        self._model = model
        self._batch_size = batch_size
        self._seed = seed
        self._features = task_format.build_training_features(tokenization)
        self.name = task.name
        self.size = len(self._features.inputs)
        data_hash = task.splits.hashes["train_sha256"][:16]
        self.identity = f"{data_hash}, {task_format.name or 'head'}, {tokenization.max_length} tokens"
        self.auxiliary_modules: dict[str, nn.Module] = {}
        if model is not bundle.model:
            self.auxiliary_modules[get_head_directory_name(task.name)] = _extract_head(model, bundle.model)

    def create_source(
        self, bundle: ModelBundle, precision: Precision, distributed: DistributedContext
    ) -> TaskStepSource:
        """Return the task's steps. `bundle` must be on its training device."""
        model = self._model.to(bundle.model.device)
        return TaskStepSource(
            task_format=self._task_format,
            features=self._features,
            backend=self._task_format.create_backend(model, bundle.tokenizer, precision),
            batch_size=self._batch_size,
            seed=self._seed,
            distributed=distributed,
        )


def prepare_tasks(
    tasks: Sequence[FinetuneTask[Any, Any]],
    bundle: ModelBundle,
    source: ModelSource | None,
    batch_size: int,
    seed: int,
) -> list[TaskData]:
    """Give each task a model that shares the body of `bundle.model`, which must be on the CPU.

    If the family has a pooler, all heads share one. It starts from that of `source`, if there is one.
    """
    prepared_tasks = []
    pooler = None
    for task in tasks:
        task_format = select_trainable_format(task, bundle.model.config)
        model = bundle.model
        if isinstance(task_format, HeadFormat):
            with use_seed(seed):
                model = task_format.init_model(bundle.model.config, bundle.tokenizer)
                if getattr(model.base_model, "pooler", None) is not None:
                    if pooler is None:
                        pooler = _load_pooler(source) if source else model.base_model.pooler
                    model.base_model.pooler = pooler
            share_weights(model.base_model, bundle.model.base_model)
        prepared_tasks.append(TaskData(task_format, model, bundle, batch_size, seed))
    return prepared_tasks


def _load_pooler(source: ModelSource) -> nn.Module:
    base_model, _ = source.load_with_head("")
    return copy.deepcopy(base_model.pooler)


def _extract_head(model: nn.Module, shared_model: nn.Module) -> nn.Module:
    """Return a module with the parameters of `model` that `shared_model` lacks, under the same names."""
    head = nn.Module()
    shared_ids = set(map(id, shared_model.parameters()))
    for name, parameter in model.named_parameters():
        if id(parameter) not in shared_ids:
            *module_names, parameter_name = name.split(".")
            module = head
            for module_name in module_names:
                if not hasattr(module, module_name):
                    module.add_module(module_name, nn.Module())
                module = module.get_submodule(module_name)
            module.register_parameter(parameter_name, parameter)
    return head
