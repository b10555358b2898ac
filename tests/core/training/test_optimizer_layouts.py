import torch
from safetensors.torch import save

from factlab.core.distributed import DistributedContext
from factlab.core.training.config import OptimizerConfig
from factlab.core.training.optimizer import Optimizer


def test_optimizer_updates_and_saves_transposed_weight_on_two_ranks(monkeypatch):
    monkeypatch.setattr(DistributedContext, "all_reduce_sum", lambda *_: None)
    config = OptimizerConfig(learning_rate=0.1, warmup=0, schedule="constant", weight_decay=0, clip=0)
    weight = torch.nn.Parameter(torch.zeros(2, 3).T)
    gradient = torch.tensor([[1.0, -1], [1, -1], [1, -1]])
    optimizer = Optimizer({"weight": weight}, config, DistributedContext(0, 2))
    loss = (weight * gradient).sum()
    loss.backward()
    optimizer.update(loss.detach(), 0.1)
    torch.testing.assert_close(weight.detach(), -0.1 * gradient)
    save(optimizer.state)
