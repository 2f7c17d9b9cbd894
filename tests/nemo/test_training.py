import tarfile

import pytest
import torch
import yaml
from nemo.core.optim.lr_scheduler import prepare_lr_scheduler

import checkrail
import launch
from contract import PluginContract
from helpers import python, refused, run
from speech_files import drops


class TestContract(PluginContract):
    framework, preload = "nemo", "import nemo.collections.common.data.lhotse, nemo.core"


@pytest.mark.slow
def test_a_plain_script_trains_logs_its_drop_and_saves_a_model_that_needs_no_checkrail(speech):
    printed = run(*launch.nemo(speech, "trainer.max_steps=5", "batch_seconds=20", "buckets=1"))
    assert "read 40 rows, kept 39" in printed
    assert "Trained 5 steps" in printed
    assert [drop["name"] for drop in drops()] == ["audio/39.wav"]
    with tarfile.open("model.nemo") as archive:
        saved = yaml.safe_load(archive.extractfile("./model_config.yaml"))["train_ds"]
    assert len(saved["bucket_duration_bins"]) == len(saved["bucket_batch_size"]) == 1
    printed = python("""
        import sys, torch
        sys.modules.update(dict.fromkeys(["checkrail", "hydra_plugins"]))
        from nemo.collections.asr.models import EncDecCTCModelBPE
        model = EncDecCTCModelBPE.restore_from("model.nemo").eval()
        length = torch.tensor([8000])
        scores = model(input_signal=torch.rand(1, 8000), input_signal_length=length)[0]
        print("blanks", scores.shape[-1] - model.tokenizer.vocab_size)
    """)
    assert "blanks 1" in printed


def scheduled(**keys):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    return prepare_lr_scheduler(optimizer, {"name": "PiecewiseLinear", "max_steps": 9, **keys})[
        "scheduler"
    ]


def test_the_schedule_by_name():
    checkrail.register("nemo")
    scheduler, rates = scheduled(knots=[0, 2], values=[1, 0.5], warmup_steps=None), []
    for _ in range(4):
        rates += scheduler.get_last_lr()
        scheduler.optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.05])
    with refused("bad-option", "values[1]: It is not set", "min_lr"):
        scheduled(knots=[0, 2], values=[1, None], min_lr=1e-6)
