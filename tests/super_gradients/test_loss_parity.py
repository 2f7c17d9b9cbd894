from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from super_gradients.training.losses import PPYoloELoss
from super_gradients.training.losses.ppyolo_loss import ATSSAssigner
from super_gradients.training.models.detection_models.pp_yolo_e.pp_yolo_head import PPYOLOEHead

from checkrail.super_gradients import CheckedPPYoloELoss
from detection_batches import assert_alike, items_and_gradients, predictions, targets
from helpers import ROOT, ranks

AS_STOCK = partial(CheckedPPYoloELoss, assign_nearest=False)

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
    ours = items_and_gradients(AS_STOCK(classes, **mode), outputs, rows)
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


class AllOfASmallLevel(ATSSAssigner):
    """Stock's assigner, asked for no more anchors than each level has."""

    def _gather_topk_pyramid(self, distances, counts, mask):
        chosen, indices, first = [], [], 0
        for level in distances.split(counts, -1):
            count = level.shape[-1]
            self.topk = min(9, count)
            own, index = super()._gather_topk_pyramid(level, [count], mask)
            chosen.append(own)
            indices.append(index + first)
            first += count
        return torch.cat(chosen, -1), torch.cat(indices, -1)


@pytest.mark.parametrize("size", [(32, 32), (64, 64), (96, 64), (32, 256)])
@pytest.mark.parametrize("static", [True, False])
def test_an_image_whose_levels_have_fewer_anchors_than_the_assigner_takes(size, static):
    outputs, rows = predictions(3, size=size), targets(3, 4, size=size, sides=(12, 60))
    stock = PPYoloELoss(5, use_static_assigner=static)
    if static:
        with pytest.raises(RuntimeError, match="k out of range"):
            stock(outputs, rows)
        stock.static_assigner = AllOfASmallLevel(num_classes=5)
    ours = items_and_gradients(AS_STOCK(5, use_static_assigner=static), outputs, rows)
    assert_alike(ours, items_and_gradients(stock, outputs, rows))
    usual = CheckedPPYoloELoss(5, use_static_assigner=static)
    assert usual(outputs, rows)[0].isfinite()
    assert usual.boxes_unassigned == 0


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
    loss = AS_STOCK(5, use_static_assigner=False)
    loss(outputs, rows)
    assert loss.boxes_unassigned == 2


def test_the_sequential_flag_still_gives_the_batched_result():
    outputs, rows = predictions(), targets(sides=(4, 9), boxes=30)
    arguments = {"num_classes": 5, "use_static_assigner": False}
    ours = items_and_gradients(AS_STOCK(**arguments, use_batched_assignment=False), outputs, rows)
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
    plain = AS_STOCK(5, use_static_assigner=static)
    nearest = CheckedPPYoloELoss(5, use_static_assigner=static)
    before = items_and_gradients(plain, predictions(), rows)[1]
    after = items_and_gradients(nearest, predictions(), rows)[1]
    assert (plain.boxes_seen, plain.boxes_unassigned, nearest.boxes_unassigned) == (3, 2, 0)
    assert caplog.text.count("boxes-unassigned") == 1
    assert (before[0, :, 1] < 0).sum() == 0
    pulled_up = predictions()[3][after[0, :, 1] < 0]
    assert len(pulled_up) == 2
    assert ((pulled_up - 32).abs() == 4).all()


def taught(loss, outputs, rows):
    """The anchors whose box is trained, as (image, anchor)."""
    return items_and_gradients(loss, outputs, rows)[2].abs().sum(2).nonzero().tolist()


@every_mode
@settings(max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    boxes=st.sampled_from([3, 40, 189]),
    sides=st.sampled_from([(1, 7), (2, 60), (40, 96)]),
)
def test_by_default_every_box_gets_an_anchor_of_its_own(mode, seed, boxes, sides):
    # At this size an image has 189 anchors.
    size, loss = (96, 96), CheckedPPYoloELoss(5, **mode)
    outputs, rows = predictions(2, size=size, seed=seed), targets(2, boxes, 5, size, sides, seed)
    anchors = taught(loss, outputs, rows)
    assert (loss.boxes_seen, loss.boxes_unassigned) == (2 * boxes, 0)
    assert set(map(tuple, anchors)) >= set(map(tuple, taught(AS_STOCK(5, **mode), outputs, rows)))
    assert boxes < 189 or len(anchors) == 2 * 189


@every_mode
def test_the_default_is_stocks_loss_where_no_object_lacks_an_anchor(mode):
    flat, outside = [0, 1, 50.5, 50, 0, 0], [1, 1, 400, 400, 20, 20]
    rows = torch.tensor([[0, 1, 50, 50, 30, 30], [1, 2, 90, 70, 60, 40], flat, outside])
    ours, stock = (kind(5, **mode) for kind in (CheckedPPYoloELoss, PPYoloELoss))
    assert_alike(*(items_and_gradients(loss, predictions(), rows) for loss in (ours, stock)))


def test_more_boxes_than_anchors_are_counted(caplog):
    loss = CheckedPPYoloELoss(5, use_static_assigner=False)
    loss(predictions(1, size=(96, 96)), targets(1, 200, 5, (96, 96), (2, 20)))
    assert loss.boxes_unassigned == 11
    assert "more boxes than anchors" in caplog.text


@pytest.mark.parametrize(("side", "stride"), [(3, 8), (300, 16), (600, 32)])
def test_the_anchor_is_on_the_finest_level_that_reaches_in_ppyoloes_order_too(side, stride):
    head = PPYOLOEHead(num_classes=3, in_channels=(8, 8, 8)).train()
    outputs = head([torch.randn(1, 8, 640 // each, 640 // each) for each in head.fpn_strides])
    # Of two equal boxes, ATSS gives the second nothing.
    rows = torch.tensor([[0.0, 1, 318, 318, side, side]] * 2)
    ours, stock = (taught(kind(3), outputs, rows) for kind in (CheckedPPYoloELoss, AS_STOCK))
    new = [anchor for image, anchor in ours if [image, anchor] not in stock]
    assert set(outputs[5][new, 0].tolist()) == {stride}
    assert ((outputs[3][new] - 318).abs() < 2 * stride).all()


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
        loss = CheckedPPYoloELoss(5, use_static_assigner=False, assign_nearest=False)
        ours = items_and_gradients(loss, outputs, rows)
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


@pytest.mark.parametrize("static", [False, True])
def test_a_nearest_anchor_is_taught_no_more_confidence_than_its_box_earns(static):
    # The guess overlaps this speck little. A target near 1 lowers AP on real images.
    outputs, rows = predictions(), torch.tensor([[0, 1, 32, 32, 7.9, 7.9]])
    with torch.no_grad():
        outputs[0].fill_(-2.0)
    loss = CheckedPPYoloELoss(5, use_static_assigner=static)
    assert (items_and_gradients(loss, outputs, rows)[1] >= 0).all()
    assert len(taught(loss, outputs, rows)) == 1
