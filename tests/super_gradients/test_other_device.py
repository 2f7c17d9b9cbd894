"""The loss, where a tensor that stayed on the host would show."""

import pytest
import torch

from checkrail.super_gradients import CheckedPPYoloELoss
from checkrail.super_gradients.loss_parts import nearest
from detection_batches import assert_alike, items_and_gradients, predictions, targets
from other_device import other_device


def away(static, spread):
    loss = CheckedPPYoloELoss(5, use_static_assigner=static, class_weights=[1, 2, 3, 4, 5])
    (logits, bins, priors, points, counts, strides) = outputs = predictions(spread=spread)
    rows = targets(boxes=20, sides=(2, 100))
    with other_device() as device:
        heads = [head.detach().to(device).requires_grad_() for head in (logits, bins)]
        there = *heads, priors.to(device), points.to(device), counts, strides.to(device)
        found = [part.cpu() for part in items_and_gradients(loss, there, rows.to(device))]
    return found, items_and_gradients(loss, outputs, rows)


@pytest.mark.parametrize("static", [False, True], ids=["aligned", "atss"])
@pytest.mark.parametrize("spread", [0, 1])
def test_results_are_the_hosts(static, spread):
    assert_alike(*away(static, spread))


def test_a_planted_fault_is_caught(monkeypatch):
    monkeypatch.setattr(nearest, "send", lambda device, *arrays: map(torch.from_numpy, arrays))
    with pytest.raises(RuntimeError, match="two devices"):
        away(False, 1)
