"""Annotation files of COCO-train's size, from a few real annotations."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import measuring

FOLDER = measuring.SCRATCH / "detectron2"
IMAGES = FOLDER / "images"

# Annotations an image in the training files of COCO and LVIS.
PER_IMAGE = {"instances": 7.3, "keypoints": 2.2, "lvis": 12.7}
_CROWDS = 0.014
_LVIS_CLASSES = 1203
_LINKS_A_FILE = 50_000

Entry = dict[str, Any]


def repeated(sample: Path, images: int, kind: str) -> Path:
    """The sample's images in turn, each with a random choice of its annotations."""
    path, rng = FOLDER / f"{kind}_{images}.json", np.random.default_rng(0)
    if path.exists():
        return path
    content = json.loads(sample.read_bytes())
    originals = content["images"]
    listed = [
        originals[n % len(originals)] | {"id": n, "file_name": f"train2017/{n:012}.jpg"}
        for n in range(images)
    ]
    _link_images(listed)
    categories = content["categories"]
    if kind == "keypoints":
        categories = [{"id": 1, "name": "person"}]
    elif kind == "lvis":
        numbers = range(1, _LVIS_CLASSES + 1)
        categories = [{"id": n, "name": f"class {n}", "frequency": "c"} for n in numbers]
        for image in listed:
            image["coco_url"] = image.pop("file_name")
            image["neg_category_ids"] = rng.integers(1, _LVIS_CLASSES + 1, 9).tolist()
            image["not_exhaustive_category_ids"] = []
    with path.with_suffix(".part").open("w") as file:
        file.write(json.dumps({"images": listed, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for number, entry in enumerate(_annotations(content, images, kind, rng)):
            file.write("," * bool(number) + json.dumps(entry | {"id": number + 1}))
        file.write("]}")
    return path.with_suffix(".part").rename(path)


def _annotations(content: Entry, images: int, kind: str, rng: Any) -> Iterator[Entry]:
    entries, originals = content["annotations"], content["images"]
    crowds = sum(entry["iscrowd"] for entry in entries)
    a_round = PER_IMAGE[kind] * len(originals)
    crowd_share = 0 if kind == "lvis" else _CROWDS
    chances = (
        a_round * (1 - crowd_share) / (len(entries) - crowds),
        a_round * crowd_share / max(crowds, 1),
    )
    own = [[e for e in entries if e["image_id"] == image["id"]] for image in originals]
    for image in range(images):
        for entry in own[image % len(own)]:
            if rng.random() < chances[entry["iscrowd"]]:
                yield _varied(entry, kind, rng) | {"image_id": image}


def _varied(entry: Entry, kind: str, rng: Any) -> Entry:
    """Each number moves by under a pixel, as exact repeats would compress too well."""

    def moved(values: list[float]) -> list[float]:
        return (values + rng.random(len(values))).round(2).tolist()

    entry = entry | {"bbox": moved(entry["bbox"])}
    if not entry["iscrowd"]:
        entry["segmentation"] = list(map(moved, entry["segmentation"]))
    if kind == "keypoints":
        seen = rng.integers(3, size=(17, 1))
        places = (entry["bbox"][:2] + rng.random((17, 2)) * entry["bbox"][2:]).astype(int)
        points = np.hstack([places * (seen > 0), seen]).ravel().tolist()
        entry |= {"category_id": 1, "keypoints": points, "num_keypoints": int((seen > 0).sum())}
    elif kind == "lvis":
        entry["category_id"] = int(rng.integers(_LVIS_CLASSES)) + 1
        del entry["iscrowd"]
    return entry


def _link_images(listed: list[Entry]) -> None:
    """Hard links to a few blank pictures. The check reads only a file's start and end."""
    (IMAGES / "train2017").mkdir(parents=True, exist_ok=True)
    for image in listed:
        size = image["width"], image["height"]
        blank = IMAGES / f"{size}_{image['id'] // _LINKS_A_FILE}.jpg"
        if not blank.exists():
            Image.new("RGB", size).save(blank)
        if not (IMAGES / image["file_name"]).exists():
            os.link(blank, IMAGES / image["file_name"])
