from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from super_gradients.training.losses import PPYoloELoss

from checkrail.super_gradients import CheckedPPYoloELoss
from detection_batches import assert_alike, items_and_gradients, predictions, targets
from helpers import ROOT, ranks

every_mode = pytest.mark.parametrize(
    "mode",
    [
        {"use_static_assigner": s, "use_varifocal_loss": v}
        for s in (False, True)
        for v in (True, False)
    ],
    ids=["aligned-varifocal", "aligned-focal", "atss-varifocal", "atss-focal"],
)


def compare(outputs, rows, **mode):
    classes = outputs[0].shape[-1]
    ours = items_and_gradients(CheckedPPYoloELoss(classes, **mode), outputs, rows)
    assert_alike(ours, items_and_gradients(PPYoloELoss(classes, **mode), outputs, rows))


@every_mode
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    boxes=st.integers(1, 40),
    sides=st.sampled_from([(2, 12), (8, 100), (100, 300)]),
    size=st.sampled_from([(160, 160), (224, 96), (96, 128)]),
    spread=st.sampled_from([0.0, 1.0, 4.0]),
    whole_pixels=st.booleans(),
)
def test_items_and_gradients_equal_stock(mode, seed, boxes, sides, size, spread, whole_pixels):
    rows = targets(3, boxes, size=size, sides=sides, seed=seed)
    rows = rows[
        torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[seed % 3 :]
    ]
    if whole_pixels:
        # Where a predicted edge lies exactly on a true one, GIoU has no derivative. Equal
        # predictions have whole-pixel edges, so their boxes get a little wider.
        rows = rows.round() + torch.tensor([0, 0, 0, 0, 0.5, 0.5]) * (spread == 0)
    compare(predictions(3, size=size, seed=seed, spread=spread), rows, **mode)


@every_mode
def test_at_full_size(mode):
    size = (640, 640)
    compare(predictions(2, 80, size), targets(2, 100, 80, size, (8, 320)), **mode)


@every_mode
@pytest.mark.parametrize(
    "rows",
    [
        [],
        [[1, 2, 50, 50, 30, 30]],
        [[0, 0, 0, 0, 0, 0], [0, 1, 50, 50, 30, 30]],
        [[0, 1, 50, 50, 30, 30], [0, 2, 50, 50, 30, 30]],
        [[0, 1, 50.5, 50, 0, 0], [1, 1, 80, 80, 500, 500]],
        [[0, 1, 400, 400, 20, 20], [0, 1, -30, -30, 100, 100]],
    ],
    ids=["empty", "an-empty-image", "padding", "twins", "flat-and-vast", "outside"],
)
def test_unusual_valid_batches(mode, rows):
    compare(predictions(), torch.tensor(rows, dtype=torch.float32).view(-1, 6), **mode)


def test_float64_targets():
    compare(predictions(), targets().double(), use_static_assigner=False)


def test_a_contested_anchor_goes_to_a_box_that_does_not_contain_it():
    # Two specks claim the anchor at (44, 44). What it predicts overlaps the third box most.
    rows = torch.tensor([[0, 0, 44, 44, 3, 3], [0, 1, 44, 44, 4, 4], [0, 2, 80.5, 80.5, 60, 60.0]])
    outputs = predictions(1)
    compare(outputs, rows, use_static_assigner=False)
    loss = CheckedPPYoloELoss(5, use_static_assigner=False)
    loss(outputs, rows)
    assert loss.boxes_unassigned == 2


def test_the_sequential_flag_still_gives_the_batched_result():
    outputs, rows = predictions(), targets(sides=(4, 9), boxes=30)
    arguments = {"num_classes": 5, "use_static_assigner": False}
    ours = items_and_gradients(
        CheckedPPYoloELoss(**arguments, use_batched_assignment=False), outputs, rows
    )
    assert_alike(ours, items_and_gradients(PPYoloELoss(**arguments), outputs, rows))
    sequential = PPYoloELoss(**arguments, use_batched_assignment=False)(outputs, rows)[1]
    assert not torch.allclose(sequential, ours[0], rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_predictions(dtype):
    logits, bins, *rest = predictions()
    halves = [tensor.detach().to(dtype).requires_grad_() for tensor in (logits, bins)]
    loss = CheckedPPYoloELoss(5, use_static_assigner=False)
    with torch.autocast("cpu", dtype):
        items, gradient, _ = items_and_gradients(loss, (*halves, *rest), targets())
    assert gradient.dtype == dtype
    assert torch.equal(items, loss((*(half.float() for half in halves), *rest), targets())[1])


def test_class_weights_scale_each_class_of_the_classification_loss():
    weights = [1, 0, 3, 1, 0.5]
    plain = items_and_gradients(CheckedPPYoloELoss(5), predictions(), targets())
    weighted = items_and_gradients(
        CheckedPPYoloELoss(5, class_weights=weights), predictions(), targets()
    )
    torch.testing.assert_close(weighted[1], plain[1] * torch.tensor(weights))
    assert torch.equal(weighted[2], plain[2])


@pytest.mark.parametrize("static", [False, True])
def test_boxes_without_an_anchor_are_reported_or_given_their_nearest(static, caplog):
    # Between the anchors of every level.
    rows = torch.tensor([[0, 1, 32, 32, 4, 4], [0, 1, 32.5, 32, 4, 4], [0, 2, 90, 90, 60, 60.0]])
    plain = CheckedPPYoloELoss(5, use_static_assigner=static)
    nearest = CheckedPPYoloELoss(5, use_static_assigner=static, assign_nearest=True)
    before = items_and_gradients(plain, predictions(), rows)[1]
    after = items_and_gradients(nearest, predictions(), rows)[1]
    assert (plain.boxes_seen, plain.boxes_unassigned, nearest.boxes_unassigned) == (3, 2, 0)
    assert caplog.text.count("boxes-unassigned") == 1
    assert (before[0, :, 1] < 0).sum() == 0
    pulled_up = predictions()[3][after[0, :, 1] < 0]
    assert len(pulled_up) == 2
    assert ((pulled_up - 32).abs() == 4).all()


@pytest.mark.slow
def test_two_ranks_get_stock_gradients_and_log_the_true_loss():
    ranks(f"""
        sys.path.insert(0, "{ROOT / "tests/support"}")
        import torch
        from super_gradients import is_distributed
        from super_gradients.common.environment.device_utils import device_config
        from super_gradients.training.losses import PPYoloELoss
        from checkrail.super_gradients import CheckedPPYoloELoss, RepeatFactorSampler
        from detection_batches import *

        assert is_distributed()
        outputs, rows = predictions(seed=rank), targets(seed=rank, boxes=9 * rank)
        ours = items_and_gradients(CheckedPPYoloELoss(5, use_static_assigner=False), outputs, rows)
        stock = items_and_gradients(PPYoloELoss(5, use_static_assigner=False), outputs, rows)
        assert_alike(ours, (stock[0] / 2, *stock[1:]))
        torch.save(ours[0], f"items{{rank}}")
    """)
    first, second = predictions(seed=0), predictions(seed=1)
    together = (torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]]), *first[2:])
    rows = targets(seed=1, boxes=9) + torch.tensor([2, 0, 0, 0, 0, 0])
    expected = PPYoloELoss(5, use_static_assigner=False)(together, rows)[1]
    torch.testing.assert_close(torch.load(Path("items0")), expected, rtol=1e-5, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_mode
def test_on_a_gpu(mode):
    outputs = [part.cuda() if torch.is_tensor(part) else part for part in predictions()]
    compare(tuple(outputs), targets().cuda(), **mode)
