"""Read a data.yaml as Ultralytics, Roboflow and CVAT write it."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from checkrail.core.codes import MISSING_IMAGE
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.integers import is_integer
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.super_gradients import codes
from checkrail.super_gradients.boxes.limits import MAX_CLASSES
from checkrail.super_gradients.yolo.bit_depth import checked_image_bits
from checkrail.super_gradients.yolo.class_lists import check_class_lists
from checkrail.super_gradients.yolo.exports import data_yaml_in
from checkrail.super_gradients.yolo.label_files import LabelFormat
from checkrail.super_gradients.yolo.overlap import copies_among
from checkrail.super_gradients.yolo.splits import Pair, Sample, pair_folders, read_split

_VALIDATION = ("val", "valid", "validation")
_SPLITS = ("train", *_VALIDATION, "test")
_TEXT_KEYS = {
    spelling
    for key in ("names", "nc", "path", *_SPLITS)
    for spelling in (key, key.title(), key.upper())
}
_MAX_LIST_BYTES = 2**30
_MAX_KEYPOINTS = 10_000


@dataclass(frozen=True)
class DataYaml:
    """`root` is the file's `path` key. A *source* is a folder or a list that a split names."""

    path: Path
    names: list[str]
    form: LabelFormat
    root: str
    splits: dict[str, list[str]]
    image_bits: int | None

    @classmethod
    def read(cls, path: Path) -> DataYaml:
        """`path` is the file, or an export's folder."""
        if path.is_dir():
            path = data_yaml_in(path)
        written = read_yaml_mapping(path, as_text=_TEXT_KEYS)
        # CVAT writes Train and Validation.
        content = {key.lower(): value for key, value in written.items()} | written
        with Options(str(path)) as options:
            names = _names(content, options)
            splits = _splits(content, options)
            root = str(options.path("path", content.get("path") or "."))
            polygons = str(content.get("task")).lower() in ("segment", "obb")
            form = LabelFormat(len(names), _keypoint_values(content, options), polygons)
            image_bits = checked_image_bits(content.get("image_bits"), options)
        return cls(path, names, form, root, splits, image_bits)

    def split_named(self, wanted: str) -> str:
        """The file's own name for a split: val, valid and validation stand for each other."""
        names = [wanted]
        if wanted in _VALIDATION:
            names += _VALIDATION
        for name in names:
            if name in self.splits:
                return name
        raise codes.NO_IMAGES.refusal(
            place=self.path,
            problem=f"It has no split {quoted(wanted)}.",
            remedy=f"Add `{wanted}: {wanted}/images`, or choose from {', '.join(self.splits)}.",
            value=wanted,
        )

    def samples(self, split: str, report: Report, *, decode: bool = False) -> list[Sample]:
        pairs = []
        for source in self.splits[split]:
            pairs += self._pairs(split, source, report)
        if split == "train":
            pairs = self._without_held_out(pairs, report)
        check_class_lists(self.path.parent, [label for _, label in pairs], self.names, report)
        samples = read_split(pairs, self.form, report, image_bits=self.image_bits, decode=decode)
        if self.form.keypoint_values:
            finding = codes.KEYPOINTS_IGNORED(
                place=f"{self.path}, {split}",
                problem="It has pose labels, as kpt_shape says.",
                remedy="Their boxes are used, and their keypoints left out.",
            )
            report.add(finding)
        return samples

    def inputs(self) -> list[Path]:
        """This file, its lists, and each folder that holds its images or labels, or would."""
        paths = {self.path}
        for split, sources in self.splits.items():
            for source in sources:
                paths.add(self._located(source))
                with suppress(CheckrailError):
                    for image, label_file in self._pairs(split, source, Report()):
                        paths.update([image.parent, label_file.parent])
        return sorted(paths)

    def _without_held_out(self, pairs: list[Pair], report: Report) -> list[Pair]:
        copies = copies_among([image for image, _ in pairs], self._held_out(report))
        if not copies:
            return pairs
        kept = [pair for pair in pairs if pair[0] not in copies]
        copy, original = next(iter(copies.items()))
        place, count = f"{self.path}, train", len(pairs) - len(kept)
        overlap = (
            f"{count:,} of its {len(pairs):,} images are in another split too "
            f"({copy} is {original})"
        )
        if not kept:
            raise codes.NO_IMAGES.refusal(
                place=place,
                problem=f"{overlap}, so none is left to train on.",
                remedy="Split them, or name the very same folder for both if that is meant.",
                value=count,
            )
        finding = codes.SPLIT_OVERLAP(
            place=place,
            problem=f"{overlap}, so they are left out of training.",
            remedy="Keep each image in one split.",
            value=count,
        )
        report.add(finding)
        return kept

    def _held_out(self, report: Report) -> list[Path]:
        """The other splits' images, but for folders and lists that `train` names too."""
        training = {os.path.realpath(self._located(source)) for source in self.splits["train"]}
        images = []
        for split, sources in self.splits.items():
            if split == "train":
                continue
            for source in sources:
                if os.path.realpath(self._located(source)) in training:
                    finding = codes.SAME_SOURCE(
                        place=f"{self.path}, {split}",
                        problem=f"{quoted(source)} is named for train too.",
                        remedy="It stays in both, so its scores are those of trained images.",
                        value=source,
                    )
                    report.add(finding)
                    continue
                # That split reports its own faults, and need not be on this machine.
                with suppress(CheckrailError):
                    images += [image for image, _ in self._pairs(split, source, Report())]
        return images

    def _pairs(self, split: str, source: str, report: Report) -> list[Pair]:
        found = self._located(source)
        if not os.path.exists(found):
            named = source if self.root == "." else str(Path(self.root, source))
            raise codes.NO_IMAGES.refusal(
                place=f"{self.path}, {split}",
                problem=f"{quoted(named)} does not exist.",
                remedy=self._guess(named) or "Give it relative to this file or `path`.",
                value=named,
            )
        if found.is_dir():
            return pair_folders(found, _label_folder(found), report)
        return self._listed(found, report)

    def _located(self, source: str) -> Path:
        """The folder of images or the list that `source` names. It may not exist."""
        found = _first_existing(self._candidates(source)) or next(self._candidates(source))
        if os.path.isdir(found / "images") and os.path.isdir(found / "labels"):
            return found / "images"
        return found

    def _candidates(self, source: str) -> Iterator[Path]:
        here, source = self.path.parent, source.replace("\\", "/")
        # Roboflow writes ../train/images for a folder beside the file. That reading comes first,
        # or the train folder of a neighbouring dataset could be taken.
        for root in (here / self.root.replace("\\", "/"), here):
            yield root / source.removeprefix("../")
            yield root / source

    def _guess(self, missing: str) -> str:
        """A remedy that names what lies beside this file and is probably meant, or ""."""
        here, parts = self.path.parent, PurePosixPath(missing.replace("\\", "/")).parts
        tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
        exact = [tail for tail in tails if os.path.exists(here / tail)]
        meant = exact[0] if exact else _similar_folder(here, "/".join(parts[-2:]))
        if meant is None:
            return ""
        return f"Probably {here / meant} is meant: write {meant}."

    def _listed(self, listing: Path, report: Report) -> list[Pair]:
        lines = read_text(listing, _MAX_LIST_BYTES).replace("\\", "/").splitlines()
        pairs = []
        absent = Report(skip_bad=report.skip_bad)
        label_folder = cache(_label_folder)
        for number, raw in enumerate(lines, start=1):
            line = raw.strip().strip('"')
            if not line:
                continue
            # CVAT starts each line with data/, for a folder that its export does not hold.
            beside = listing.parent / line, listing.parent / line.removeprefix("data/")
            image = _first_existing(chain(beside, self._candidates(line)))
            if image is not None:
                pairs.append((image, label_folder(image.parent) / f"{image.stem}.txt"))
            else:
                # One guess is enough, and each costs a search.
                remedy = "" if absent.findings else self._guess(line)
                finding = MISSING_IMAGE(
                    place=f"{listing}, line {number}",
                    problem=f"The image {quoted(line)} does not exist.",
                    remedy=remedy or "Give it relative to the list.",
                    value=line,
                )
                absent.reject(finding)
        if not pairs and absent.findings:
            raise BadValueError(absent.findings[0])
        if not pairs:
            raise codes.NO_IMAGES.refusal(
                place=listing, problem="It is empty.", remedy="List the images."
            )
        report.merge(absent)
        return pairs


def _similar_folder(root: Path, wanted: str) -> str | None:
    """The folder, up to two levels under `root`, whose relative path is spelt most like it."""
    by_lower_case = {}
    for folder in chain(root.glob("*/"), root.glob("*/*/")):
        if folder.is_dir():
            name = str(folder.relative_to(root))
            by_lower_case[name.lower()] = name
    close = difflib.get_close_matches(wanted.lower(), by_lower_case, 1, cutoff=0.8)
    return by_lower_case[close[0]] if close else None


def _first_existing(paths: Iterable[Path]) -> Path | None:
    return next(filter(os.path.exists, paths), None)


def _splits(content: dict[str, Any], options: Options) -> dict[str, list[str]]:
    """The folders and lists of each split that the file names. `train` must be among them."""
    splits = {}
    for split in _SPLITS:
        sources = content.get(split)
        if not sources and split != "train":
            continue
        if not sources or not isinstance(sources, list):
            sources = [sources]
        splits[split] = [str(options.path(split, source)) for source in sources]
    return splits


def _keypoint_values(content: dict[str, Any], options: Options) -> int:
    shape = content.get("kpt_shape")
    if shape is None:
        return 0
    is_pair = isinstance(shape, list) and len(shape) == 2
    if is_pair and all(is_integer(n) and 0 < n <= _MAX_KEYPOINTS for n in shape):
        return int(shape[0] * shape[1])
    options.refuse(
        "kpt_shape",
        shape,
        problem=f"{quoted(shape)} is not two whole numbers from 1 to {_MAX_KEYPOINTS:,}.",
        remedy="Write it as [17, 3].",
    )
    return 0


def _names(content: dict[str, Any], options: Options) -> list[str]:
    given, count = content.get("names"), content.get("nc")
    if count is not None:
        count = options.integer("nc", _number(count), minimum=1, maximum=MAX_CLASSES)
    if given is None:
        given = count
    names = class_names("names", _number(given), options)
    if names and count not in (None, len(names)):
        options.refuse(
            "nc",
            count,
            problem=f"{count:,} differs from the {len(names):,} names.",
            remedy="Correct one of them.",
        )
    return [str(name) for name in names]


def _number(value: object) -> object:
    """Text of decimal digits as an integer. Anything else is returned as it is."""
    if isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):
        return int(value)
    return value


def class_names(key: str, given: object, options: Options) -> list[Any]:
    """The names from a list, from a map of class numbers to names, or from their number."""
    if is_integer(given):
        count = options.integer(key, given, minimum=1, maximum=MAX_CLASSES)
        return [str(number) for number in range(count)]
    if isinstance(given, Mapping):
        by_number = {_number(number): name for number, name in given.items()}
        if set(by_number) != set(range(len(given))):
            options.refuse(
                key,
                list(given),
                problem=f"The numbering {quoted(list(given))} has gaps.",
                remedy="Number the classes 0, 1, 2 and on.",
            )
            return []
        given = [by_number[number] for number in range(len(given))]
    names = options.sequence(key, given)
    for name in names:
        # A recipe's YAML has turned `no` into False, and `1.10` into 1.1, before it gets here.
        if not (isinstance(name, str) or is_integer(name)):
            options.refuse(
                key,
                name,
                problem=f"{quoted(name)} is no name.",
                remedy="Write each name, in quotes.",
            )
            return []
    for name, count in Counter(map(str, names)).most_common(1):
        if count > 1:
            options.refuse(
                key,
                name,
                problem=f"The name {quoted(name)} is repeated.",
                remedy="SuperGradients needs a name of its own for each class.",
            )
    return names


def _label_folder(images: Path) -> Path:
    """The last `images` in the path becomes `labels`; failing that, labels lie beside images."""
    parts = list(images.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    labels = Path(*parts)
    if not labels.is_dir() and any(images.glob("*.txt")):
        return images
    return labels
