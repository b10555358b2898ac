import torch

from factlab.trainer import weighted_loss


def test_weighted_loss_without_labels_is_zero():
    logits = torch.randn(2, 3, 5, requires_grad=True)
    loss = weighted_loss(logits, torch.full((2, 3), -100), torch.ones(5))
    loss.backward()
    assert loss.item() == 0
    assert not logits.grad.any()
