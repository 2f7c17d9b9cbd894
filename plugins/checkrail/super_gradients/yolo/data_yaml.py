"""Read a data.yaml as Ultralytics, Roboflow and CVAT write it."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import NO_VALUE, VALUE, error, info
from checkrail.core.integers import is_integer
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.super_gradients.yolo.label_files import LabelFormat
from checkrail.super_gradients.yolo.overlap import warn_of_overlap
from checkrail.super_gradients.yolo.splits import Pair, Sample, pair_folders, read_split

MAX_CLASSES = 1_000_000

_VALIDATION = ("val", "valid", "validation")
_SPLITS = ("train", *_VALIDATION, "test")
_MAX_LIST_BYTES = 2**30


@dataclass(frozen=True)
class DataYaml:
    path: Path
    names: list[str]
    form: LabelFormat
    root: str
    splits: dict[str, list[str]]

    @classmethod
    def read(cls, path: Path) -> DataYaml:
        written = read_yaml_mapping(path)
        # CVAT writes Train and Validation.
        content = {key.lower(): value for key, value in written.items()} | written
        with Options(str(path)) as options:
            names = _names(content, options)
            splits = {}
            for split in _SPLITS:
                if (given := content.get(split)) or split == "train":
                    sources = given if isinstance(given, list) and given else [given]
                    splits[split] = [str(options.path(split, source)) for source in sources]
            root = str(options.path("path", content.get("path") or "."))
            polygons = str(content.get("task")).lower() in ("segment", "obb")
            form = LabelFormat(len(names), _keypoint_values(content, options), polygons)
        return cls(path, names, form, root, splits)

    def split_named(self, wanted: str) -> str:
        """The file's own name for a split: val, valid and validation stand for each other."""
        for name in (wanted, *(_VALIDATION if wanted in _VALIDATION else ())):
            if name in self.splits:
                return name
        remedy = f"Add a line such as `{wanted}: {wanted}/images`. It has {', '.join(self.splits)}."
        raise BadValueError(error("no-images", self.path, wanted, f"has no split {VALUE}", remedy))

    def samples(self, split: str, report: Report, *, decode: bool = False) -> list[Sample]:
        samples = read_split(self._pairs(split, report), self.form, report, decode=decode)
        if self.form.keypoint_values:
            place, problem = f"{self.path}, {split}", "has pose labels, as kpt_shape says"
            remedy = "Their boxes are used, and their keypoints left out."
            report.add(info("keypoints-ignored", place, NO_VALUE, problem, remedy))
        if split != "train":
            # The training split reports its own faults, and need not be on this machine.
            with suppress(CheckrailError):
                training = [image for image, _ in self._pairs("train", Report())]
                warn_of_overlap(split, [sample.image for sample in samples], training, report)
        return samples

    def _pairs(self, split: str, report: Report) -> list[Pair]:
        pairs = []
        for source in self.splits[split]:
            found = _first_existing(self._candidates(source))
            if found is None:
                place = f"{self.path}, {split}"
                named = source if self.root == "." else str(Path(self.root, source))
                remedy = self._guess(named) or "Give it relative to this file or `path`."
                raise BadValueError(error("no-images", place, named, "does not exist", remedy))
            if found.is_dir():
                both = (found / "images").is_dir() and (found / "labels").is_dir()
                images = found / "images" if both else found
                pairs += pair_folders(images, _label_folder(images), report)
            else:
                pairs += self._listed(found, report)
        return pairs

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
        if not exact:
            folders = (f for depth in ("*/", "*/*/") for f in here.glob(depth) if f.is_dir())
            known = {str(f.relative_to(here)).lower(): str(f.relative_to(here)) for f in folders}
            close = difflib.get_close_matches("/".join(parts[-2:]).lower(), known, 1, cutoff=0.8)
            exact = [known[name] for name in close]
        return f"Probably {here / exact[0]} is meant: write {exact[0]}." if exact else ""

    def _listed(self, listing: Path, report: Report) -> list[Pair]:
        lines = read_text(listing, _MAX_LIST_BYTES).replace("\\", "/").splitlines()
        pairs, absent, label_folder = [], Report(skip_bad=report.skip_bad), cache(_label_folder)
        for number, raw in enumerate(lines, start=1):
            if not (line := raw.strip().strip('"')):
                continue
            # CVAT starts each line with data/, for a folder that its export does not hold.
            beside = listing.parent / line, listing.parent / line.removeprefix("data/")
            if image := _first_existing(iter(beside)) or _first_existing(self._candidates(line)):
                pairs.append((image, label_folder(image.parent) / f"{image.stem}.txt"))
            else:
                # One guess is enough, and each costs a search.
                remedy = "" if absent.findings else self._guess(line)
                remedy = remedy or "Give it relative to the list."
                place, problem = f"{listing}, line {number}", "lists an image that does not exist"
                absent.reject(error("missing-image", place, line, problem, remedy))
        if not pairs:
            empty = error("no-images", listing, NO_VALUE, "is empty", "List the images.")
            raise BadValueError(*absent.findings[:1] or [empty])
        report.merge(absent)
        return pairs


def _first_existing(paths: Iterator[Path]) -> Path | None:
    return next(filter(os.path.exists, paths), None)


def _keypoint_values(content: dict[str, Any], options: Options) -> int:
    shape = content.get("kpt_shape")
    if shape is None:
        return 0
    if isinstance(shape, list) and len(shape) == 2 and all(is_integer(n) and n > 0 for n in shape):
        return int(shape[0] * shape[1])
    options.refuse("kpt_shape", shape, "is not two whole numbers", "Write it as [17, 3].")
    return 0


def _names(content: dict[str, Any], options: Options) -> list[str]:
    given, count = content.get("names"), content.get("nc")
    if count is not None:
        count = int(count) if isinstance(count, str) and count.isdecimal() else count
        count = options.integer("nc", count, minimum=1, maximum=MAX_CLASSES)
    names = class_names("names", count if given is None else given, options)
    if names and count not in (None, len(names)):
        options.refuse("nc", count, f"differs from the {len(names)} names", "Correct one of them.")
    return [str(name) for name in names]


def class_names(key: str, given: Any, options: Options) -> list[Any]:
    """The names from a list, from a map of class numbers to names, or from their number."""
    if is_integer(given):
        count = options.integer(key, given, minimum=1, maximum=MAX_CLASSES)
        return [str(number) for number in range(count)]
    if isinstance(given, Mapping):
        by_number = {str(number): name for number, name in given.items()}
        numbers = [str(number) for number in range(len(given))]
        if set(by_number) != set(numbers):
            options.refuse(key, list(given), "has gaps", "Number the classes 0, 1, 2 and on.")
            return []
        given = [by_number[number] for number in numbers]
    names = options.sequence(key, given)
    if nested := [name for name in names if isinstance(name, (list, dict))]:
        options.refuse(key, nested[0], "holds something that is no name", "Put it in quotes.")
        return []
    for name, count in Counter(map(str, names)).most_common(1):
        if count > 1:
            remedy = "SuperGradients needs a name of its own for each class."
            options.refuse(key, name, "repeats a name", remedy)
    return names


def _label_folder(images: Path) -> Path:
    """The last `images` in the path becomes `labels`; failing that, labels lie beside images."""
    parts = list(images.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    labels = Path(*parts)
    return labels if labels.is_dir() or not any(images.glob("*.txt")) else images
