"""Stock's loader helpers, with the checked dataset, collate function and sampler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import hydra
from omegaconf import DictConfig
from super_gradients.common.environment.cfg_utils import load_dataset_params
from super_gradients.training.dataloaders import dataloaders
from super_gradients.training.datasets.detection_datasets import RoboflowDetectionDataset
from torch.utils.data import DataLoader, Dataset

from checkrail.core import discovery
from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.super_gradients.augmentation.augmented_dataset import AugmentedDataset
from checkrail.super_gradients.collate import CheckedDetectionCollateFN
from checkrail.super_gradients.dataset import CheckedYoloDataset

Params = Mapping[str, Any] | None

_YOLO = "coco_detection_yolo_format_base_dataset_params"
_ROBOFLOW = "roboflow_detection_dataset_params"
_LOCATION_KEYS = ("data_dir", "images_dir", "labels_dir", "classes")
_SAMPLER = "RepeatFactorSampler"
_PIXELS = ("bgr_0_255", "rgb_0_1")


class _RoboflowDataset(AugmentedDataset, RoboflowDetectionDataset):
    """Stock's Roboflow dataset, with checkrail's augmentation."""


def checked_yolo_train(
    dataset_params: Params = None, dataloader_params: Params = None
) -> DataLoader:
    """`coco_detection_yolo_format_train` with the checked dataset, collate function and sampler.

    Args:
        dataset_params: `{"data_yaml": PATH}`, or stock's folders and classes, with any other
            arguments of `CheckedYoloDataset`. The transforms default to stock's. With those,
            `"pixels": "rgb_0_1"` gives what YOLO-NAS's COCO weights expect, not "bgr_0_255".
        dataloader_params: As for stock's helper. `sampler` may give options, as in
            `{"RepeatFactorSampler": {"mode": "irfs"}}`, or be None for a plain shuffle.

    Examples:
        >>> loader = checked_yolo_train({"data_yaml": "data/data.yaml"}, {"batch_size": 4})
        >>> loader.dataset.classes
        ['red', 'green', 'blue']
    """
    return _yolo_loader("train", dataset_params, {"sampler": _SAMPLER, **_plain(dataloader_params)})


def checked_yolo_val(dataset_params: Params = None, dataloader_params: Params = None) -> DataLoader:
    """`coco_detection_yolo_format_val` with the checked dataset and collate function.

    Args:
        dataset_params: As for `checked_yolo_train`. Add `"split": "test"` for the test images.
        dataloader_params: As for stock's helper.

    Examples:
        >>> len(checked_yolo_val({"data_yaml": "data/data.yaml"}).dataset)
        8
    """
    return _yolo_loader("val", dataset_params, _plain(dataloader_params))


def balanced_roboflow_train(
    dataset_params: Params = None, dataloader_params: Params = None
) -> DataLoader:
    """`roboflow_train_yolox` with `RepeatFactorSampler`.

    Stock's helper always adds `min_samples`, which no sampler can stand beside. Here the sampler
    takes it over.

    Args:
        dataset_params: As for stock's helper.
        dataloader_params: As for `checked_yolo_train`.

    Examples:
        >>> recipe = {"train_dataloader": "balanced_roboflow_train"}
    """
    dataset = _stocks_dataset(_ROBOFLOW, _RoboflowDataset, _plain(dataset_params), is_train=True)
    defaults = load_dataset_params(_ROBOFLOW).train_dataloader_params
    return _loader(dataset, defaults, {"sampler": _SAMPLER, **_plain(dataloader_params)})


def _yolo_loader(split: str, dataset_params: Params, given: dict[str, Any]) -> DataLoader:
    stock = load_dataset_params(_YOLO)
    params = _plain(dataset_params)
    coco = {key: stock[f"{split}_dataset_params"][key] for key in _LOCATION_KEYS}
    location = _take_location(params, coco, split)
    params.setdefault("ignore_empty_annotations", False)
    pixels = _take_pixels(params)

    def build_dataset(**merged: Any) -> CheckedYoloDataset:
        """Stock calls this with `params` merged over its defaults."""
        arguments = {key: value for key, value in merged.items() if key not in _LOCATION_KEYS}
        arguments |= location
        if pixels is not None:
            arguments["transforms"] = _default_transforms(arguments["transforms"], split, pixels)
        dataset = CheckedYoloDataset(**arguments)
        dataset.dataset_params = arguments
        return dataset

    dataset = _stocks_dataset(_YOLO, build_dataset, params, is_train=split == "train")
    # A recipe repeats stock's default by name. An object is the user's own choice.
    if given.get("collate_fn") in (None, "DetectionCollateFN", "CheckedDetectionCollateFN"):
        given["collate_fn"] = CheckedDetectionCollateFN(dataset.output_target_format)
    return _loader(dataset, stock[f"{split}_dataloader_params"], given)


def _stocks_dataset(
    config_name: str, build: Callable[..., Dataset], params: dict[str, Any], *, is_train: bool
) -> Dataset:
    """Stock merges `params` over a config's defaults only while it builds a whole loader."""
    loader = dataloaders.get_data_loader(config_name, build, is_train, params, {"num_workers": 0})
    return loader.dataset


def _take_location(params: dict[str, Any], coco: dict[str, Any], split: str) -> dict[str, Any]:
    """Take the folders and the classes out of `params`, and return those that the dataset needs.

    They are kept out of stock's merge, which cannot put a map of names over COCO's list.
    """
    location = {}
    for key in _LOCATION_KEYS:
        value = params.pop(key, None)
        if value is not None:
            location[key] = value
    if set(location) == {"data_dir"} and params.get("data_yaml") is None:
        # In stock, a `data_dir` alone means COCO's folders. Without those, it is an export.
        coco_images = os.path.join(str(location["data_dir"]), coco["images_dir"])
        if not os.path.isdir(coco_images):
            params["data_yaml"] = location.pop("data_dir")
    if params.get("data_yaml") is not None:
        params.setdefault("split", split)
        # A recipe that includes stock's defaults repeats COCO's folders and classes.
        return {key: value for key, value in location.items() if value != coco[key]}
    if params.get("split") is None:
        return coco | location
    return location


def _take_pixels(params: dict[str, Any]) -> str | None:
    """Takes the option out of `params`. None if the user's own transforms decide."""
    given = params.pop("pixels", None)
    with Options("dataset_params") as options:
        if params.get("transforms") is None:
            params.pop("transforms", None)
            if "input_dim" in params and params["input_dim"] is None:
                problem = "The default transforms need a size."
                options.refuse("input_dim", None, problem=problem, remedy="Give one: [640, 640].")
            return options.choice("pixels", given or _PIXELS[0], _PIXELS)
        if given is not None:
            options.refuse(
                "pixels",
                given,
                problem=f"{quoted(given)} applies only to the default transforms.",
                remedy="Add DetectionRGB2BGR(prob=1) and DetectionStandardize() to your own.",
            )
    return None


def _default_transforms(stock: list[Any], split: str, pixels: str) -> list[Any]:
    *augmentations, rescale, targets = stock
    if split != "train":
        # Stock leaves boxes of a pixel or less out of validation, so that missing them is free.
        # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/transforms/transforms.py
        targets["DetectionTargetsFormatTransform"]["min_bbox_edge_size"] = 0
    if pixels == "rgb_0_1":
        swap = {"DetectionRGB2BGR": {"prob": 1.0}}
        divide = {"DetectionStandardize": {"max_value": 255.0}}
        return [*augmentations, swap, rescale, divide, targets]
    return stock


def _loader(dataset: Dataset, defaults: DictConfig, given: dict[str, Any]) -> DataLoader:
    discovery.register("super_gradients")
    params = _plain(hydra.utils.instantiate(defaults))
    params |= {key: value for key, value in given.items() if value is not None}
    with Options("dataloader_params") as options:
        options.integer("batch_size", params["batch_size"], minimum=1)
        workers = options.integer("num_workers", params["num_workers"])
    params["num_workers"] = min(workers, len(dataset))
    if params.get("dataset") == type(dataset).__name__:
        del params["dataset"]
    if params.get("sampler") == _SAMPLER:
        params["sampler"] = {_SAMPLER: {}}
    if "min_samples" in params and _SAMPLER in params.get("sampler", ()):
        # Beside a sampler, stock hands `min_samples` on to torch's DataLoader, which fails.
        # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/dataloaders/dataloaders.py
        min_samples = params.pop("min_samples")
        sampler_options = params["sampler"][_SAMPLER]
        if "num_samples" not in sampler_options:
            sampler_options.setdefault("min_samples", min_samples)
    loader = dataloaders.get(dataset=dataset, dataloader_params=_plain(params))
    if len(loader) == 0:
        # With fewer images than a batch, drop_last would leave nothing to train on.
        return dataloaders.get(dataset=dataset, dataloader_params=params | {"drop_last": False})
    return loader


def _plain(params: Params) -> dict[str, Any]:
    """A copy of nested mappings, because stock writes into those that it is given."""
    copy = {}
    for key, value in (params or {}).items():
        copy[key] = _plain(value) if isinstance(value, Mapping) else value
    return copy
