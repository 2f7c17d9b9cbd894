"""The metadata of a `checkrail/` name. Import it only once detectron2 has been."""

from __future__ import annotations

from typing import Any

from detectron2.data import Metadata, MetadataCatalog

from checkrail.detectron2.callers import frames
from checkrail.detectron2.checks.classes import ID_MAP, MODEL_CLASSES
from checkrail.detectron2.datasets.datasets_file import Mix, Wrapped
from checkrail.detectron2.datasets.sources import SOURCES, part_names
from checkrail.detectron2.serving.ground_truth import json_file_of

# These describe one part's files. The rest, such as the classes, holds for a mix.
_OF_ONE_PART = ("json_file", "image_root", "evaluator_type")


class FollowingMetadata(Metadata):
    """Has what was set on it, and otherwise what its source has at that moment.

    `json_file` is chosen when it is asked for. An evaluator may be built before any loader, and
    most registered datasets are never used, so neither loading nor registering is the time.
    """

    def __getattribute__(self, key: str) -> Any:
        name = super().__getattribute__("__dict__").get("name")
        if name in MODEL_CLASSES and key == ID_MAP:
            return MODEL_CLASSES[name].id_map
        if name in MODEL_CLASSES and key == "thing_classes":
            if frames.is_listing_scores():
                return MODEL_CLASSES[name].names_by_id
            return MODEL_CLASSES[name].names
        if key == "json_file" and name in SOURCES:
            path = json_file_of(name, self.as_dict().get("json_file"))
            if path is not None:
                return path
        return super().__getattribute__(key)

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_"):
            values = self.as_dict()
            if key in values:
                return values[key]
        return super().__getattr__(key)

    def __setattr__(self, key: str, value: object) -> None:
        # Metadata refuses a second value for a key. An inherited one must not count as the first.
        own = Metadata(**vars(self))
        setattr(own, key, value)
        self.__dict__.update(vars(own))

    def as_dict(self) -> dict[str, Any]:
        """As registered: with the user's own `json_file`, and the dataset's own classes."""
        source, inherited = SOURCES.get(self.name), {}
        if isinstance(source, Wrapped) and source.dataset in MetadataCatalog:
            inherited = MetadataCatalog.get(source.dataset).as_dict()
        elif isinstance(source, Mix):
            first = part_names(self.name)[0]
            if not isinstance(SOURCES.get(first), Mix):
                inherited = MetadataCatalog.get(first).as_dict()
            inherited = {k: value for k, value in inherited.items() if k not in _OF_ONE_PART}
        return inherited | vars(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Metadata, (), self.as_dict()


def follow(name: str) -> None:
    held = MetadataCatalog.get(name)
    if not isinstance(held, FollowingMetadata):
        MetadataCatalog[name] = FollowingMetadata(**held.as_dict())
