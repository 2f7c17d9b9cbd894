"""Run the frameworks' own commands offline, with their files kept in one folder."""

from __future__ import annotations

import sys
from importlib.resources import files
from pathlib import Path

Command = tuple[list[str], dict[str, str]]
"""The arguments, and the environment variables that they need."""


def offline(folder: Path) -> dict[str, str]:
    """Variables that turn off telemetry and downloads, and keep traffic on loopback."""
    return {
        "CHECKRAIL_CACHE": str(folder / "cache"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "OTEL_SDK_DISABLED": "true",
        "SUPER_GRADIENTS_LOG_DIR": str(folder / "sg_logs"),
        "UPLOAD_LOGS": "FALSE",
        "WANDB_MODE": "disabled",
    }


def shipped(name: str) -> str:
    return str(files("checkrail_configs") / name)


def super_gradients(data: Path, *overrides: str) -> Command:
    module = ["-m", "super_gradients.train_from_recipe", "--config-name=checkrail_yolo_nas_s"]
    return [sys.executable, *module, f"data_dir='{data}'", "num_classes=3", *overrides], {}


def detectron2(data: Path, *overrides: str, lazy: bool = False) -> Command:
    variables = {
        "DETECTRON2_ENV_MODULE": "checkrail.detectron2",
        "CHECKRAIL_DATASETS": shipped("checkrail_datasets.yaml"),
        "DETECTRON2_DATASETS": str(data),
    }
    tool = "tools.lazyconfig_train_net" if lazy else "tools.train_net"
    config = shipped("checkrail_lazy_retinanet.py" if lazy else "checkrail_faster_rcnn.yaml")
    return [sys.executable, "-m", tool, "--config-file", config, *overrides], variables


def lightgbm(data: Path, *overrides: str) -> Command:
    command = [
        sys.executable,
        "-m",
        "checkrail",
        "lightgbm",
        "train",
        shipped("checkrail_focal.yaml"),
    ]
    return [*command, f"data={data / 'train.csv'}", f"valid={data / 'valid.csv'}", *overrides], {}


def nemo(data: Path, *overrides: str) -> Command:
    script = [str(Path(__file__).with_name("nemo_train.py")), "--config-name=checkrail_ctc_tiny"]
    inputs = [f"manifest='{data / 'train.json'}'", f"tokenizer_dir='{data / 'tokenizer'}'"]
    return [sys.executable, *script, *inputs, *overrides], {}
