import json
from pathlib import Path

import pytest
import torch
from detectron2.solver import LRMultiplier
from torch.optim.lr_scheduler import LambdaLR

import launch
import sample_data
from checkrail.core import PiecewiseLinear
from checkrail.detectron2 import PiecewiseLinearParamScheduler
from contract import PluginContract
from helpers import refused, run


class TestContract(PluginContract):
    framework, preload = "detectron2", "import detectron2.engine"


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.json").read_text().splitlines()]


@pytest.mark.slow
def test_the_stock_tool_gives_the_same_losses_and_predictions_as_with_the_stock_names(tmp_path):
    data = sample_data.shapes(tmp_path / "data", train=8, valid=3, size=64)
    for split in ("train", "valid"):
        coco = json.loads((data / split / "coco.json").read_text())
        coco["annotations"] = coco["annotations"][2:]
        (data / split / "coco.json").write_text(json.dumps(coco))
    Path("stock.py").write_text(
        "def setup_environment():\n"
        "    from detectron2.data.datasets import register_coco_instances\n"
        "    for s in ('train', 'valid'):\n"
        "        register_coco_instances(s, {}, f'data/{s}/coco.json', f'data/{s}/images')\n"
    )
    small = "SEED 1 SOLVER.MAX_ITER 4 INPUT.MIN_SIZE_TRAIN (64,) INPUT.MIN_SIZE_TEST 64".split()
    small += ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"]
    small += ["DATALOADER.REPEAT_THRESHOLD", "0.5"]
    printed = run(*launch.detectron2(data, *small, "OUTPUT_DIR", "ours"))
    names = "DATASETS.TRAIN ('train',) DATASETS.TEST ('valid',) OUTPUT_DIR stock".split()
    run(launch.detectron2(data, *small, *names)[0], {"DETECTRON2_ENV_MODULE": "stock.py"})

    assert (
        "checkrail/my_train: 7 images, after 1 without usable annotations, memory-mapped" in printed
    )
    assert "Start inference on 3 batches" in printed
    ours, stock = (
        {k: v for k, v in metrics(f)[0].items() if "loss" in k} for f in ("ours", "stock")
    )
    assert ours == stock
    assert ours["total_loss"] > 0
    ours, stock = (
        Path(f, "inference/coco_instances_results.json").read_text() for f in ("ours", "stock")
    )
    assert ours == stock != "[]"


@pytest.mark.slow
def test_the_lazy_config_trains_with_the_schedule(tmp_path):
    data = sample_data.shapes(tmp_path / "data", train=8, valid=2, size=64)
    small = [
        "train.max_iter=4",
        "train.log_period=1",
        "train.output_dir=out",
        "model.test_topk_candidates=9",
    ]
    run(*launch.detectron2(data, *small, "lr_multiplier.knots=[0,0.5,1]", lazy=True))
    rates = [entry["lr"] for entry in metrics("out") if "lr" in entry]
    assert rates == pytest.approx([0.001, 0.0055, 0.01, 0.00505])


def rates_of(make_scheduler):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(4):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        torch.save(scheduler.state_dict(), "state")
        scheduler.load_state_dict(torch.load("state"))
    return rates


def test_knots_in_iterations_and_in_torchs_lambda_lr():
    schedule = PiecewiseLinearParamScheduler([0, 2], [1, 0.5], num_updates=4)
    expected = pytest.approx([0.1, 0.075, 0.05, 0.05])
    assert rates_of(lambda optimizer: LRMultiplier(optimizer, schedule, 4)) == expected
    assert (
        rates_of(lambda optimizer: LambdaLR(optimizer, PiecewiseLinear([0, 2], [1, 0.5])))
        == expected
    )


def test_iterations_given_as_fractions_are_refused():
    with refused("bad-option", "num_updates"):
        PiecewiseLinearParamScheduler([0, 1000], [1, 0])
