"""What decides the loss's speed on a GPU. A CPU runs the same operations, and counts them."""

from functools import partial

import pytest
import torch
from super_gradients.training.losses import PPYoloELoss
from super_gradients.training.losses.ppyolo_loss import GIoULoss
from super_gradients.training.models.detection_models.pp_yolo_e.pp_yolo_head import (
    generate_anchors_for_grid_cell,
)

from checkrail.super_gradients import CheckedPPYoloELoss
from counting import counted
from dense_loss import dense_loss, sparse_loss
from detection_batches import (
    STRIDES,
    anchors,
    assert_alike,
    items_and_gradients,
    predictions,
    targets,
)

either_assigner = pytest.mark.parametrize("static", [False, True], ids=["aligned", "atss"])
AS_STOCK = partial(CheckedPPYoloELoss, assign_nearest=False)
FULL = (640, 640)


@either_assigner
@pytest.mark.parametrize(("boxes", "sides"), [(8, (8, 320)), (100, (8, 320)), (100, (2, 20))])
def test_kernels_and_waits_at_full_size(static, boxes, sides):
    batch = predictions(16, 80, FULL), targets(16, boxes, 80, FULL, sides)
    loss = CheckedPPYoloELoss(80, use_static_assigner=static)
    with counted() as counts:
        items_and_gradients(loss, *batch)
    assert 200 < counts.kernels.total() <= 350
    assert counts.waits == {"cpu": 3, "nonzero": 2}
    assert not {"convolution", "mm", "mv", "bmm"} & set(counts.kernels)


@either_assigner
def test_the_operations_do_not_depend_on_the_images_or_boxes(static):
    def kernels(images, boxes):
        batch = predictions(images), targets(images, boxes)
        loss = AS_STOCK(5, use_static_assigner=static)
        with counted() as counts:
            items_and_gradients(loss, *batch)
        return counts.kernels

    assert kernels(2, 10) == kernels(16, 30)


@either_assigner
@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.slow
def test_several_blocks_of_every_step_equal_stock(static, spread):
    outputs = predictions(8, 70, FULL, spread=spread)
    rows = targets(8, 260 if static else 150, 70, FULL, (8, 320)).round()
    rows[:, 4:] += 0.5
    ours, stock = (
        items_and_gradients(kind(70, use_static_assigner=static), outputs, rows)
        for kind in (AS_STOCK, PPYoloELoss)
    )
    assert_alike(ours, stock)


@either_assigner
def test_deterministic_mode(static):
    loss = CheckedPPYoloELoss(5, use_static_assigner=static)
    batch = predictions(spread=0), targets(boxes=30, sides=(2, 100)).round()
    expected = items_and_gradients(loss, *batch)
    torch.use_deterministic_algorithms(True)
    try:
        # This mode also fills new memory with NaN, which would show a read of it.
        torch.testing.assert_close(items_and_gradients(loss, *batch), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@either_assigner
def test_torch_compile_makes_no_graph_of_it(static):
    graphs, loss = [], CheckedPPYoloELoss(5, use_static_assigner=static)
    compiled = torch.compile(loss, backend=lambda graph, _: graphs.append(graph) or graph)
    for boxes in (3, 7, 12):
        batch = predictions(), targets(boxes=boxes)
        assert_alike(items_and_gradients(compiled, *batch), items_and_gradients(loss, *batch))
    assert graphs == []


def test_an_overlap_loss_that_was_changed_is_used():
    ours, stock = CheckedPPYoloELoss(5), PPYoloELoss(5)
    ours.iou_loss = stock.iou_loss = GIoULoss(loss_weight=3)
    assert_alike(*(items_and_gradients(loss, predictions(), targets()) for loss in (ours, stock)))


def test_a_second_pass_through_the_graph():
    outputs = predictions()
    total = CheckedPPYoloELoss(5)(outputs, targets())[0]
    first, second = (torch.autograd.grad(n * total, outputs[0], retain_graph=True) for n in (1, 2))
    torch.testing.assert_close(second[0], 2 * first[0], rtol=0, atol=0)


def test_logits_with_the_classes_last_in_memory():
    logits, *rest = predictions()
    batch = (logits.detach().contiguous().requires_grad_(), *rest), targets()
    assert_alike(*(items_and_gradients(k(5), *batch) for k in (CheckedPPYoloELoss, PPYoloELoss)))


@either_assigner
@pytest.mark.parametrize("function", [dense_loss, sparse_loss])
@pytest.mark.parametrize("seed", range(3))
def test_the_gpu_benchmarks_two_losses_equal_stock(static, function, seed):
    batch = predictions(3, seed=seed), targets(3, 25, sides=(4, 120), seed=seed)
    assert_alike(
        items_and_gradients(partial(function, static=static), *batch),
        items_and_gradients(PPYoloELoss(5, use_static_assigner=static), *batch),
    )


def test_the_made_up_anchors_are_a_real_heads():
    maps = [torch.empty(1, 1, 96 // stride, 224 // stride) for stride in STRIDES]
    torch.testing.assert_close(anchors((224, 96)), generate_anchors_for_grid_cell(maps, STRIDES))
