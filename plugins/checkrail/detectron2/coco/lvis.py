"""Where the entries of an LVIS file differ from COCO's."""

from __future__ import annotations

import os
from collections.abc import Sequence

from checkrail.detectron2 import codes
from checkrail.detectron2.coco import rules
from checkrail.detectron2.coco.entries import Entry, Image, Name
from checkrail.detectron2.coco.plain import Plain

_CLASS_LISTS = ("not_exhaustive_category_ids", "neg_category_ids")


class LvisEntry(Entry):
    needs_info = False
    plain = Plain

    def image(self) -> Image:
        """LVIS uses COCO's images, and only their address tells which folder each is in."""
        url = self.text("coco_url")
        if "/" not in url:
            remedy = "End it with the folder and the file, as in train2017/1.jpg."
            raise self.invalid("coco_url", url, remedy=remedy)
        class_lists = {key: self.numbers(key, self.fields.get(key, [])) for key in _CLASS_LISTS}
        name = "/".join(url.split("/")[-2:])
        return Image(name, self.pixels("height"), self.pixels("width"), class_lists)

    @staticmethod
    def image_path(root: str, name: str) -> str:
        # As in load_lvis_json, which expects the root to end with a slash.
        folder, file = name.split("/")
        return os.path.join(root + folder, file)

    def name(self) -> Name:
        if self.fields.get("frequency") not in ("r", "c", "f"):
            self._report.add(
                codes.LVIS_FREQUENCY(
                    place=self.place,
                    problem="It has no valid frequency.",
                    remedy="Training does without it. To evaluate, give r, c or f.",
                )
            )
        return super().name()

    def annotation(self, extra_keys: Sequence[str]) -> rules.Fields | None:
        """The annotation as `load_lvis_json` gives it, or None if it marks nothing."""
        box, category_id, mask = self._box(), self.identifier("category_id"), self._mask()
        if self._marks_nothing(box, mask):
            return None
        return rules.lvis_annotation(box, category_id, mask, self._extras(extra_keys))

    def lacks_for_evaluation(self) -> list[str]:
        if rules.is_count(self.fields.get("area")):
            return []
        return ["area"]


FORMATS = {"coco": Entry, "lvis": LvisEntry}
