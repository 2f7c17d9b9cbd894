"""Read a data.yaml as Ultralytics and Roboflow write it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.super_gradients.yolo.splits import Pair, pair_folders

MAX_CLASSES = 1_000_000

_SPLITS = ("train", "val", "valid", "validation", "test")
_MAX_LIST_BYTES = 2**30


@dataclass(frozen=True)
class DataYaml:
    path: Path
    names: list[str]
    root: str
    splits: dict[str, list[str]]

    @classmethod
    def read(cls, path: Path) -> DataYaml:
        content = read_yaml_mapping(path)
        with Options(str(path)) as options:
            names = _names(content, options)
            splits = {}
            for split in _SPLITS:
                if (given := content.get(split)) or split == "train":
                    sources = given if isinstance(given, list) else [given]
                    splits[split] = [str(options.path(split, source)) for source in sources]
            root = str(options.path("path", content.get("path") or "."))
        return cls(path, names, root, splits)

    def pairs(self, split: str, report: Report) -> list[Pair]:
        pairs = []
        for source in self.splits[split]:
            found = next((path for path in self._candidates(source) if path.exists()), None)
            if found is None:
                place, remedy = f"{self.path}, {split}", "Give it relative to this file or `path`."
                raise BadValueError(error("no-images", place, source, "does not exist", remedy))
            if found.is_dir():
                pairs += pair_folders(found, _label_folder(found), report)
            else:
                pairs += _listed(found)
        return pairs

    def _candidates(self, source: str) -> Iterator[Path]:
        here, source = self.path.parent, source.replace("\\", "/")
        # Roboflow writes ../train/images for a folder beside the file. That reading comes first,
        # or the train folder of a neighbouring dataset could be taken.
        for root in (here / self.root.replace("\\", "/"), here):
            yield root / source.removeprefix("../")
            yield root / source


def _names(content: dict[str, Any], options: Options) -> list[str]:
    given, count = content.get("names"), content.get("nc")
    if count is not None:
        count = int(count) if isinstance(count, str) and count.isdecimal() else count
        count = options.integer("nc", count, minimum=1, maximum=MAX_CLASSES)
        if given is None:
            return [str(number) for number in range(count)]
    if isinstance(given, Mapping):
        by_number = {str(key): name for key, name in given.items()}
        numbers = [str(number) for number in range(len(given))]
        if set(by_number) != set(numbers):
            options.refuse("names", list(given), "has gaps", "Number the classes 0, 1, 2 and on.")
        given = [by_number.get(number, "") for number in numbers]
    names = options.sequence("names", given)
    if nested := [name for name in names if isinstance(name, (list, dict))]:
        options.refuse("names", nested[0], "holds something that is no name", "Put it in quotes.")
        return []
    if names and count not in (None, len(names)):
        options.refuse("nc", count, f"differs from the {len(names)} names", "Correct one of them.")
    return [str(name) for name in names]


def _label_folder(images: Path) -> Path:
    """The last `images` in the path becomes `labels`; failing that, labels lie beside images."""
    parts = list(images.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    labels = Path(*parts)
    return labels if labels.is_dir() or not any(images.glob("*.txt")) else images


def _listed(listing: Path) -> list[Pair]:
    lines = read_text(listing, _MAX_LIST_BYTES).replace("\\", "/").splitlines()
    images = [listing.parent / line.strip() for line in lines if line.strip()]
    if not images:
        raise BadValueError(error("no-images", listing, NO_VALUE, "is empty", "List the images."))
    folders = {folder: _label_folder(folder) for folder in {image.parent for image in images}}
    return [(image, folders[image.parent] / f"{image.stem}.txt") for image in images]
