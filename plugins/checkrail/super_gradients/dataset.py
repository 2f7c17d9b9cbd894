"""A YOLO-format dataset that accounts for every line of its labels."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from super_gradients.training.datasets.data_formats.bbox_formats.normalized_cxcywh import (
    normalized_cxcywh_to_xyxy,
)
from super_gradients.training.datasets.detection_datasets.yolo_format_detection import (
    YoloDarknetFormatDetectionDataset,
)
from super_gradients.training.transforms.transforms import DetectionMosaic, DetectionRandomAffine

from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.integers import checked_index, is_integer
from checkrail.core.options import Options
from checkrail.core.report import KEPT_PER_CODE, SHOWN_PER_CODE, Report
from checkrail.super_gradients import codes
from checkrail.super_gradients.augmentation.augmented_dataset import AugmentedDataset
from checkrail.super_gradients.boxes.limits import prediction_limits
from checkrail.super_gradients.pixels.decoding import read_bgr
from checkrail.super_gradients.pixels.resized_images import ResizedImages
from checkrail.super_gradients.run.start import start_evaluation, start_run
from checkrail.super_gradients.run.stock_callers import length_is_asked_before_a_pass
from checkrail.super_gradients.yolo.bit_depth import checked_image_bits
from checkrail.super_gradients.yolo.class_lists import check_class_lists, moved_name
from checkrail.super_gradients.yolo.data_yaml import DataYaml, class_names
from checkrail.super_gradients.yolo.label_files import LabelFormat
from checkrail.super_gradients.yolo.splits import Sample, pair_folders, read_split

logger = logging.getLogger(__name__)

_LONGEST_SIDE = 2**14


class CheckedYoloDataset(AugmentedDataset, YoloDarknetFormatDetectionDataset):
    """`YoloDarknetFormatDetectionDataset` that accounts for every line of its labels.

    Its attribute `report` holds what was found in the files.

    Args:
        data_dir: The dataset's folder.
        images_dir: The images' folder, relative to `data_dir`. Subfolders are included.
        labels_dir: The label files' folder, relative to `data_dir`.
        classes: The classes' names, as a list or by number, or how many there are. With
            `data_yaml`, names rename the file's classes, and a number must agree with it.
        class_ids_to_ignore: Classes whose boxes are left out.
        ignore_invalid_labels: Skip and list bad lines and images, where otherwise they raise.
            Stock's default is true.
        show_all_warnings: Log up to 1,000 findings of each kind, not 10.
        ignore_empty_annotations: Leave out images with no boxes. Stock's default is true.
        data_yaml: A data.yaml or its folder, in place of the three folders and the classes.
        split: The split to read from `data_yaml`. With `data_dir`, the folders default to
            `<split>/images` and `<split>/labels`.
        cache_images: Keep the resized images in checkrail's cache, so that each is decoded once.
        image_bits: How many bits of a 16-bit file count, from 8 to 16. It may be left out if
            `data_yaml` gives it, or if the images' values need all 16.
        **kwargs: `DetectionDataset`'s arguments, such as `input_dim` and `transforms`.

    Examples:
        >>> dataset = CheckedYoloDataset("data", "train/images", "train/labels", classes=3)
        >>> image, boxes = dataset[0]
    """

    def __init__(
        self,
        data_dir: str | None = None,
        images_dir: str | None = None,
        labels_dir: str | None = None,
        classes: Sequence[str] | Mapping[int, str] | int | None = None,
        class_ids_to_ignore: Sequence[int] | None = None,
        ignore_invalid_labels: bool = False,
        show_all_warnings: bool = False,
        *,
        ignore_empty_annotations: bool = False,
        data_yaml: str | Path | None = None,
        split: str | None = None,
        cache_images: bool = True,
        image_bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._data_yaml: DataYaml | None = None
        self._split = str(split or "train").lower()
        if data_yaml is not None:
            folders = {"data_dir": data_dir, "images_dir": images_dir, "labels_dir": labels_dir}
            self._data_yaml = _read_data_yaml(data_yaml, folders)
            data_dir = str(self._data_yaml.path.parent)
        elif split is not None:
            images_dir = images_dir or f"{split}/images"
            labels_dir = labels_dir or f"{split}/labels"
        with Options("CheckedYoloDataset") as options:
            data_dir = str(options.path("data_dir", data_dir))
            images_dir = str(options.path("images_dir", images_dir or "."))
            labels_dir = str(options.path("labels_dir", labels_dir or "."))
            names = _names(classes, self._data_yaml, options)
            ignored = _ignored_classes(class_ids_to_ignore, len(names), options)
            options.flag("ignore_invalid_labels", ignore_invalid_labels)
            options.flag("show_all_warnings", show_all_warnings)
            options.flag("ignore_empty_annotations", ignore_empty_annotations)
            options.flag("cache_images", cache_images)
            self.image_bits = _image_bits(image_bits, self._data_yaml, options)
            _check_stocks_options(kwargs, options)
        self.report = Report(skip_bad=ignore_invalid_labels)
        super().__init__(
            data_dir,
            images_dir,
            labels_dir,
            names,
            ignored,
            ignore_invalid_labels,
            show_all_warnings,
            ignore_empty_annotations=ignore_empty_annotations,
            **kwargs,
        )
        left_out = self._n_samples - len(self)
        if left_out:
            finding = codes.IMAGES_IGNORED(
                place=self.images_folder,
                problem=f"It has {left_out:,} images with no boxes, which are left out.",
                remedy="Set ignore_empty_annotations to false to train on them.",
                value=left_out,
            )
            self.report.add(finding)
        self.report.log(logger, KEPT_PER_CODE if show_all_warnings else SHOWN_PER_CODE)
        # Decoding a JPEG at a reduced size changes its pixels a little. That is lost in a random
        # zoom, but validation must get exactly stock's pixels.
        zooms = (DetectionMosaic, DetectionRandomAffine)
        self._decodes_small = any(isinstance(transform, zooms) for transform in self.transforms)
        # A subclass's own reader may give other pixels from the same files, so it is not cached.
        self._has_own_reader = type(self)._load_image is not CheckedYoloDataset._load_image
        self._by_path = {str(sample.image): sample for sample in self._samples[: self._n_samples]}
        self._resized: ResizedImages | None = None
        if cache_images and not self._has_own_reader:
            self._resized = self._open_cache()

    @classmethod
    def from_data_yaml(cls, path: str | Path, split: str, **kwargs: Any) -> CheckedYoloDataset:
        """One split of a data.yaml, under the file's class names.

        Args:
            path: A data.yaml that `checkrail super-gradients check` accepts.
            split: "train", "val" or "test". "val" also finds `valid` and `validation`.
            **kwargs: The class's other arguments, such as `input_dim` and `transforms`.

        Examples:
            >>> CheckedYoloDataset.from_data_yaml("data/data.yaml", "val").classes
            ['red', 'green', 'blue']
        """
        return cls(data_yaml=path, split=split, **kwargs)

    def __len__(self) -> int:
        # This is the dataset's only chance to act before a run or a test starts.
        if length_is_asked_before_a_pass():
            start_run()
            boxes = self.output_target_format.bboxes_format.format
            start_evaluation(self, pixel_targets=not boxes.normalized)
        return super().__len__()

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return super().__getitem__(checked_index(index, len(self), what="CheckedYoloDataset"))

    def _setup_data_source(self) -> int:
        images, labels = Path(self.data_dir, self.images_dir), Path(self.data_dir, self.labels_dir)
        if self._data_yaml is not None:
            data = replace(self._data_yaml, image_bits=self.image_bits)
            self._samples = data.samples(data.split_named(self._split), self.report)
        else:
            pairs = pair_folders(images, labels, self.report)
            names = [str(name) for name in self.classes]
            label_files = [label for _, label in pairs]
            check_class_lists(Path(self.data_dir), label_files, names, self.report)
            form = LabelFormat(len(names))
            self._samples = read_split(pairs, form, self.report, image_bits=self.image_bits)
        self.report.raise_errors()
        if not self._samples:
            nothing = codes.NO_IMAGES(
                place=images, problem="It has no usable image.", remedy="See above."
            )
            raise BadValueError(*self.report.digest("warning"), nothing)
        if self.class_ids_to_ignore:
            self._drop_ignored_classes(labels)
        self.images_folder, self.labels_folder = str(images), str(labels)
        self.images_file_names = [os.path.relpath(s.image, images) for s in self._samples]
        self.labels_file_names = [os.path.relpath(s.label_file, labels) for s in self._samples]
        return len(self._samples)

    def _drop_ignored_classes(self, labels: Path) -> None:
        # SuperGradients 3.7.1 accepts class_ids_to_ignore and never applies it.
        # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/datasets/detection_datasets/yolo_format_detection.py
        dropped = 0
        for number, sample in enumerate(self._samples):
            ignored = np.isin(sample.boxes[:, 0], self.class_ids_to_ignore)
            self._samples[number] = replace(sample, boxes=sample.boxes[~ignored])
            dropped += int(ignored.sum())
        finding = codes.BOXES_IGNORED(
            place=labels,
            problem=f"It has {dropped:,} boxes of ignored classes.",
            remedy="They are left out, as class_ids_to_ignore asks.",
            value=dropped,
        )
        self.report.add(finding)

    def get_dataset_preprocessing_params(self) -> dict[str, Any]:
        """What a checkpoint holds for `predict`, whose limits must not cut a crowded image."""
        most = max(len(sample.boxes) for sample in self._samples)
        limits = prediction_limits(most)
        return super().get_dataset_preprocessing_params() | limits

    def is_cached(self, sample: Mapping[str, Any]) -> bool:
        return self._resized is not None and sample["img_path"] in self._resized

    def _open_cache(self) -> ResizedImages:
        shapes = {path: self._resized_shape(sample) for path, sample in self._by_path.items()}
        source = Path(self.images_folder) if self._data_yaml is None else self._data_yaml.path
        options = self._split, self._n_samples, self.input_dim, self._decodes_small, self.image_bits
        return ResizedImages(shapes, self._decode_resized, source, options)

    def _load_image(self, image_path: str) -> NDArray[np.uint8]:
        return read_bgr(Path(image_path), self.image_bits)

    def _load_resized_img(self, image_path: str) -> NDArray[np.uint8]:
        if self._has_own_reader or image_path not in self._by_path:
            return super()._load_resized_img(image_path)
        if self._resized is not None and image_path in self._resized:
            return self._resized[image_path]
        return self._decode_resized(image_path)

    def _decode_resized(self, image_path: str) -> NDArray[np.uint8]:
        height, width = self._resized_shape(self._by_path[image_path])
        least_height = height if self._decodes_small else None
        image = read_bgr(Path(image_path), self.image_bits, least_height)
        if image.shape[:2] != (height, width):
            image = cv2.resize(image, (width, height))
        return image

    def _scale(self, sample: Sample) -> float:
        if self.input_dim is None:
            return 1.0
        return min(self.input_dim[0] / sample.height, self.input_dim[1] / sample.width)

    def _resized_shape(self, sample: Sample) -> tuple[int, int]:
        scale = self._scale(sample)
        return max(int(sample.height * scale), 1), max(int(sample.width * scale), 1)

    def _load_annotation(self, sample_id: int) -> dict[str, Any]:
        sample = self._samples[sample_id]
        shape, scale = (sample.height, sample.width), self._scale(sample)
        corners = normalized_cxcywh_to_xyxy(sample.boxes[:, 1:], shape)
        # Stock does not clip the further images of a mosaic, so a box could cover its neighbour.
        corners = corners.clip(0, [sample.width, sample.height] * 2) * scale
        return {
            "target": np.column_stack([corners, sample.boxes[:, 0]]),
            "initial_img_shape": shape,
            "resized_img_shape": self._resized_shape(sample),
            "img_path": str(sample.image),
            "id": np.array([sample_id]),
        }


def _read_data_yaml(path: str | Path, folders: Mapping[str, str | None]) -> DataYaml:
    with Options("CheckedYoloDataset") as options:
        for name, folder in folders.items():
            if folder is not None:
                options.refuse(
                    name,
                    folder,
                    problem=f"{quoted(folder)} conflicts with data_yaml.",
                    remedy="Give one of the two.",
                )
        path = options.path("data_yaml", path)
    return DataYaml.read(path)


def _names(classes: object, data: DataYaml | None, options: Options) -> list[Any]:
    if data is None:
        return class_names("classes", classes, options)
    if classes is None:
        return data.names
    names = class_names("classes", classes, options)
    if names and len(names) != len(data.names):
        options.refuse(
            "classes",
            classes,
            problem=f"{quoted(classes)} differs from the {len(data.names):,} classes of data_yaml.",
            remedy="Leave it out.",
        )
    if is_integer(classes):
        return data.names
    if moved_name(data.names, [str(name) for name in names]) is not None:
        options.refuse(
            "classes",
            classes,
            problem=f"{quoted(classes)} puts data_yaml's {quoted(data.names)} in another order.",
            remedy="Leave it out. To choose and renumber classes, give class_inclusion_list.",
        )
    return names


def _image_bits(given: int | None, data: DataYaml | None, options: Options) -> int | None:
    bits = checked_image_bits(given, options)
    if data is None or data.image_bits is None:
        return bits
    if bits not in (None, data.image_bits):
        options.refuse(
            "image_bits",
            bits,
            problem=f"{bits} differs from data_yaml's {data.image_bits}.",
            remedy="Leave it out.",
        )
    return data.image_bits


def _ignored_classes(given: object, classes: int, options: Options) -> list[int]:
    if given is None or (isinstance(given, Sized) and len(given) == 0):
        return []
    return [
        options.integer(f"class_ids_to_ignore[{i}]", label, maximum=classes - 1)
        for i, label in enumerate(options.sequence("class_ids_to_ignore", given))
    ]


def _check_stocks_options(kwargs: Mapping[str, Any], options: Options) -> None:
    """Stock takes any value for these, and fails only when it loads an image."""
    if kwargs.get("max_num_samples") is not None:
        options.integer("max_num_samples", kwargs["max_num_samples"], minimum=1)
    if "pixels" in kwargs:
        options.refuse(
            "pixels",
            kwargs["pixels"],
            problem="It is an option of checked_yolo_train and checked_yolo_val.",
            remedy="For RGB, put `DetectionRGB2BGR: {prob: 1}` first in both lists of transforms.",
        )
    size = kwargs.get("input_dim")
    if size is not None:
        sides = [size] if is_integer(size) else options.sequence("input_dim", size)
        for side in sides:
            options.integer("input_dim", side, minimum=1, maximum=_LONGEST_SIDE)
