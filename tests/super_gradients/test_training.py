import re
import shutil
from pathlib import Path

import pytest
import torch
from super_gradients import Trainer
from super_gradients.training import dataloaders, models
from super_gradients.training.utils.callbacks import Callback, PPYoloETrainingStageSwitchCallback
from torch.utils.data import DataLoader
from torchvision.ops import box_iou

import checkrail
import launch
import sample_data
from checkrail.super_gradients import (
    CheckedDetectionCollateFN,
    CheckedPPYoloELoss,
    CheckedYoloDataset,
    PiecewiseLinearLRScheduler,
    SamplerEpochCallback,
)
from contract import PluginContract
from helpers import python, refused, run, third_party


class TestContract(PluginContract):
    framework, preload = "super_gradients", "import super_gradients"


@pytest.mark.slow
def test_the_stock_command_trains_the_shipped_recipe(tmp_path):
    data = sample_data.shapes(tmp_path / "my data", train=16, valid=4, size=96)
    small = [
        "image_size=96",
        "batch_size=7",
        "epochs=1",
        "num_workers=1",
    ]
    printed = run(*launch.super_gradients(data, *small))
    assert "RepeatFactorSampler: 19 draws an epoch from 16 images" in printed
    assert 0 < float(re.search(r"Checkedppyoloeloss/loss = (\S+)", printed)[1]) < 100
    small[2:3] = ["epochs=2", "resume=True"]
    run(*launch.super_gradients(data, *small))
    (latest,) = Path("checkpoints").glob("checkrail_yolo_nas_s/*/ckpt_latest.pth")
    # The last of three steps in the second epoch is two thirds of the way from 1 down to 0.1.
    groups = torch.load(latest, weights_only=False)["optimizer_state_dict"]["param_groups"]
    assert groups[0]["lr"] == pytest.approx(5e-4 * 0.4, rel=0.02)


@pytest.mark.slow
def test_plugins_register_whatever_is_imported_first_and_beside_a_broken_one(tmp_path):
    variables = third_party(
        tmp_path,
        "[checkrail.super_gradients.losses]\nBroken = nowhere:Loss\nTheirLoss = theirs:TheirLoss",
        theirs="from super_gradients import Trainer\nclass TheirLoss: pass",
    )
    code = """
        import checkrail.super_gradients.loss, hydra
        from super_gradients.common.registry.registry import LOSSES
        for _ in range(2):
            with hydra.initialize(None, version_base=None):
                hydra.compose()
        assert {"CheckedPPYoloELoss", "TheirLoss"} <= set(LOSSES)
    """
    assert re.findall(r"entry point (\w+)", python(code, variables=variables)) == ["Broken"]


class Recorder(Callback):
    def __init__(self):
        self.rates, self.batches = [], []

    def on_train_batch_loss_end(self, context):
        self.rates.append(context.optimizer.param_groups[0]["lr"])
        self.batches.append(context.target.tolist())


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


def train(name, epochs, wrapped=False, told=False, **extra):
    checkrail.register("super_gradients")
    dataset = CheckedYoloDataset(".", "train/images", "train/labels", 3)
    named = {
        "sampler": "RepeatFactorSampler",
        "collate_fn": {"CheckedDetectionCollateFN": {"target_format": "XYXY_LABEL"}},
        "batch_size": 5,
    }
    loader, recorder = dataloaders.get(dataset=dataset, dataloader_params=named), Recorder()
    callbacks = [SamplerEpochCallback(loader.sampler)] if told else []
    if wrapped:
        loader = DataLoader(
            dataset, 5, sampler=Wrapper(loader.sampler), collate_fn=loader.collate_fn
        )
    parameters = {
        "max_epochs": epochs,
        "initial_lr": 1e-4,
        "lr_mode": "PiecewiseLinearLRScheduler",
        "lr_knots": [0, 1, 2],
        "lr_values": [0.2, 1, 0],
        "loss": "CheckedPPYoloELoss",
        "criterion_params": {"num_classes": 3},
        "metric_to_watch": "CheckedPPYoloELoss/loss",
        "greater_metric_to_watch_is_better": False,
        "average_best_models": False,
        "silent_mode": True,
        "sg_logger_params": {"monitor_system": False},
        "phase_callbacks": [recorder, PPYoloETrainingStageSwitchCallback(1), *callbacks],
    }
    trainer = Trainer(name, ckpt_root_dir=str(Path.cwd()))
    trainer.train(models.get("yolo_nas_s", num_classes=3), parameters | extra, loader, loader)
    assert trainer.criterion.use_static_assigner == (epochs == 1)
    return recorder


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_next_order_and_rate(tmp_path):
    sample_data.shapes(tmp_path, train=8, valid=0, size=96)
    whole = train("whole", 2)
    assert whole.rates == pytest.approx([0.2e-4, 0.6e-4, 1e-4, 0.5e-4])
    assert train("parts", 1).batches == whole.batches[:2]
    resumed = train("parts", 2, resume=True)
    assert resumed.batches == whole.batches[2:] != whole.batches[:2]
    assert resumed.rates == whole.rates[2:]

    train("wrapped", 1, wrapped=True)
    shutil.copytree("wrapped", "untold")
    assert train("wrapped", 2, wrapped=True, told=True, resume=True).batches == whole.batches[2:]
    assert train("untold", 2, wrapped=True, resume=True).batches == whole.batches[2:]


def test_a_schedule_with_unset_entries_is_refused():
    with refused("bad-option", "values[1]: It is not set", "initial_lr"):
        PiecewiseLinearLRScheduler(lr_knots=[0, 1], lr_values=[1, None], initial_lr=None)


@pytest.mark.slow
def test_a_tiny_dataset_is_overfitted_with_target_format_and_no_transform(tmp_path):
    torch.manual_seed(0)
    dataset = CheckedYoloDataset(
        sample_data.shapes(tmp_path, 2, 0, 96), "train/images", "train/labels", 3
    )
    images, rows = CheckedDetectionCollateFN("XYXY_LABEL")(list(dataset))
    model = models.get("yolo_nas_s", num_classes=3)
    loss = CheckedPPYoloELoss(3, use_static_assigner=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(60):
        optimizer.zero_grad()
        outputs = model(images / 255)
        loss(outputs, rows)[0].backward()
        optimizer.step()
    boxes, scores = outputs[0]
    for image, *corners, label in CheckedDetectionCollateFN()(list(dataset))[1].tolist():
        best = boxes[int(image), scores[int(image), :, int(label)].argmax()]
        assert box_iou(best[None], torch.tensor([corners])) > 0.7
