"""A YOLO-format dataset that accounts for every line of its labels."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from super_gradients.training.datasets.data_formats.bbox_formats.normalized_cxcywh import (
    normalized_cxcywh_to_xyxy,
)
from super_gradients.training.datasets.detection_datasets.yolo_format_detection import (
    YoloDarknetFormatDetectionDataset,
)

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.integers import checked_index, is_integer
from checkrail.core.options import Options
from checkrail.core.report import KEPT_PER_CODE, SHOWN_PER_CODE, Report
from checkrail.super_gradients.yolo.data_yaml import MAX_CLASSES
from checkrail.super_gradients.yolo.splits import pair_folders, read_split

logger = logging.getLogger(__name__)


class CheckedYoloDataset(YoloDarknetFormatDetectionDataset):
    """`YoloDarknetFormatDetectionDataset` that accounts for every line of its labels.

    Its attribute `report` holds what was found in the files.

    Args:
        data_dir: The dataset's folder.
        images_dir: The images' folder, relative to `data_dir`. Subfolders are included.
        labels_dir: The label files' folder, relative to `data_dir`.
        classes: The classes' names, or their number.
        class_ids_to_ignore: Classes whose boxes are left out.
        ignore_invalid_labels: Skip and list bad lines and images, where otherwise they raise.
            Stock's default is true.
        show_all_warnings: Log up to 1,000 findings of each kind, not 10.
        ignore_empty_annotations: Leave out images with no boxes. Stock's default is true.
        **kwargs: `DetectionDataset`'s arguments, such as `input_dim` and `transforms`.

    Example:
        >>> dataset = CheckedYoloDataset("data", "train/images", "train/labels", classes=3)
        >>> image, boxes = dataset[0]
    """

    def __init__(
        self,
        data_dir: str,
        images_dir: str,
        labels_dir: str,
        classes: Sequence[str] | int,
        class_ids_to_ignore: Sequence[int] | None = None,
        ignore_invalid_labels: bool = False,
        show_all_warnings: bool = False,
        *,
        ignore_empty_annotations: bool = False,
        **kwargs: Any,
    ) -> None:
        with Options("CheckedYoloDataset") as options:
            data_dir = str(options.path("data_dir", data_dir))
            images_dir = str(options.path("images_dir", images_dir or "."))
            labels_dir = str(options.path("labels_dir", labels_dir or "."))
            if is_integer(classes):
                count = options.integer("classes", classes, minimum=1, maximum=MAX_CLASSES)
                classes = [str(number) for number in range(count)]
            names = options.sequence("classes", classes)
            ignored = [
                options.integer(f"class_ids_to_ignore[{i}]", label, maximum=len(names) - 1)
                for i, label in enumerate(class_ids_to_ignore or ())
            ]
            options.flag("ignore_invalid_labels", ignore_invalid_labels)
            options.flag("ignore_empty_annotations", ignore_empty_annotations)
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
        if left_out := self._n_samples - len(self):
            problem = f"has {VALUE} images with no boxes, which are left out"
            remedy = "Set ignore_empty_annotations to false to train on them."
            self.report.add(
                warning("images-ignored", self.images_folder, left_out, problem, remedy)
            )
        self.report.log(logger, KEPT_PER_CODE if show_all_warnings else SHOWN_PER_CODE)

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(checked_index(index, len(self), what="CheckedYoloDataset"))

    def _setup_data_source(self) -> int:
        images, labels = Path(self.data_dir, self.images_dir), Path(self.data_dir, self.labels_dir)
        pairs = pair_folders(images, labels, self.report)
        self._samples = read_split(pairs, len(self.classes), self.report)
        self.report.raise_errors()
        if not self._samples:
            nothing = error("no-images", images, NO_VALUE, "has no usable image", "See above.")
            raise BadValueError(*self.report.digest("warning"), nothing)
        if self.class_ids_to_ignore:
            self._drop_ignored_classes(labels)
        self.images_folder, self.labels_folder = str(images), str(labels)
        self.images_file_names = [str(s.image.relative_to(images)) for s in self._samples]
        self.labels_file_names = [str(s.label_file.relative_to(labels)) for s in self._samples]
        return len(self._samples)

    def _drop_ignored_classes(self, labels: Path) -> None:
        # SuperGradients 3.7.1 accepts class_ids_to_ignore and never applies it.
        dropped = 0
        for number, sample in enumerate(self._samples):
            ignored = np.isin(sample.boxes[:, 0], self.class_ids_to_ignore)
            self._samples[number] = replace(sample, boxes=sample.boxes[~ignored])
            dropped += int(ignored.sum())
        remedy = "They are left out, as class_ids_to_ignore asks."
        self.report.add(
            info("boxes-ignored", labels, dropped, f"has {VALUE} boxes of ignored classes", remedy)
        )

    def _load_annotation(self, sample_id: int) -> dict[str, Any]:
        sample = self._samples[sample_id]
        shape, scale = (sample.height, sample.width), 1.0
        if self.input_dim is not None:
            scale = min(self.input_dim[0] / sample.height, self.input_dim[1] / sample.width)
        corners = normalized_cxcywh_to_xyxy(sample.boxes[:, 1:], shape) * scale
        return {
            "target": np.column_stack([corners, sample.boxes[:, 0]]),
            "initial_img_shape": shape,
            "resized_img_shape": (int(sample.height * scale), int(sample.width * scale)),
            "img_path": str(sample.image),
            "id": np.array([sample_id]),
        }
