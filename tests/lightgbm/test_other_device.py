"""The device pipeline, where a tensor that stayed on the host would show."""

import numpy as np
import pytest
import torch

from checkrail.lightgbm import ChunkedObjective, losses, objective
from formulas import FORMULAS, rows_for
from other_device import other_device

ROWS = rows_for(FORMULAS["focal"], 300)
WEIGHTS = torch.tensor([1.0, 2, 3, 4])


def centred(scores, labels, sizes):
    """A loss of whole ranking groups."""
    return torch.cat([part - part.mean() for part in (scores - labels).split(list(sizes))]) ** 2


OBJECTIVES = {
    "focal": lambda **options: objective("focal", alpha=[1, 2, 3, 4], **options),
    "formula": lambda **options: ChunkedObjective.from_formula(
        FORMULAS["focal"].formula, **options
    ),
    "a module's weights": lambda **options: ChunkedObjective.from_loss(
        torch.nn.CrossEntropyLoss(WEIGHTS, reduction="none"), **options
    ),
    "a global's weights": lambda **options: ChunkedObjective.from_loss(
        lambda s, y: WEIGHTS[y] * torch.nn.functional.cross_entropy(s, y, reduction="none"),
        **options,
    ),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_results_are_the_hosts(name):
    expected = np.array(OBJECTIVES[name](device="cpu").derivatives(*ROWS))
    with other_device() as device:
        made = OBJECTIVES[name](device=str(device), chunk_rows=70, threads=1)
        np.testing.assert_allclose(made.derivatives(*ROWS), expected, atol=1e-6)
    assert WEIGHTS.device.type == "cpu"


def test_a_loss_of_whole_groups():
    scores, labels, sizes = ROWS[0][:, 0], ROWS[1], [3] * 100
    errors = (scores - labels).reshape(-1, 3)
    with other_device() as device:
        made = ChunkedObjective.from_loss(centred, by_group=True, device=str(device), chunk_rows=70)
        gradient, hessian = made.derivatives(scores, labels, groups=sizes)
    np.testing.assert_allclose(gradient, 2 * (errors.T - errors.mean(1)).T.ravel(), atol=1e-5)
    np.testing.assert_allclose(hessian, 4 / 3, atol=1e-5)


def test_a_planted_fault_is_caught(monkeypatch):
    monkeypatch.setattr(losses, "_like", lambda xp, values, model: xp.tensor(values))
    OBJECTIVES["focal"](device="cpu").derivatives(*ROWS)
    with other_device() as device, pytest.raises(RuntimeError, match="two devices"):
        OBJECTIVES["focal"](device=str(device)).derivatives(*ROWS)
