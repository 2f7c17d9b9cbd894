"""Find the data.yaml in an export's folder, or say what kind of export it is."""

from __future__ import annotations

from pathlib import Path

from checkrail.super_gradients import codes

_USUAL_NAMES = ("data", "dataset")
_WRITE = "Write a data.yaml there with `train:` and `val:` for the images' folders, and `names:`"
_AS_YOLO = "Export the dataset again, in the YOLOv8 or Ultralytics format."
# What gives another export away: its name, and the remedy.
_OTHER_EXPORTS = {
    "*coco*.json": ("a COCO export", _AS_YOLO),
    "instances*.json": ("a COCO export", _AS_YOLO),
    "*.names": ("a Darknet export", f"{_WRITE} from that file."),
    "_darknet.labels": ("a Darknet export", f"{_WRITE} from that file."),
    "classes.txt": ("an export of Label Studio or labelImg", f"{_WRITE} from that file."),
    "*.xml": ("a Pascal VOC export", _AS_YOLO),
    "*.zip": ("an archive", "Unpack it."),
}


def data_yaml_in(folder: Path) -> Path:
    """It may be one folder down, where unpacking an archive often leaves it."""
    for depth in ("", "*/"):
        found = [
            path
            for path in sorted(folder.glob(f"{depth}*.[yY]*[lL]"))
            if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
        ]
        usual = [path for path in found if path.stem.lower() in _USUAL_NAMES]
        if usual:
            found = usual
        if len(found) == 1:
            return found[0]
        if found:
            names = [str(path.relative_to(folder)) for path in found]
            raise codes.NO_DATA_YAML.refusal(
                place=folder,
                problem=f"It holds {len(names):,} YAML files, such as {names[0]} and {names[1]}.",
                remedy="Name the one that is meant.",
                value=names,
            )
    for pattern, (kind, remedy) in _OTHER_EXPORTS.items():
        for depth in ("", "*/", "*/*/"):
            sign = next(folder.glob(depth + pattern), None)
            if sign is not None:
                problem = f"It has no data.yaml, and by {sign.relative_to(folder)} it is {kind}."
                raise codes.NO_DATA_YAML.refusal(place=folder, problem=problem, remedy=remedy)
    raise codes.NO_DATA_YAML.refusal(
        place=folder, problem="It has no data.yaml.", remedy=f"{_WRITE} for the classes."
    )
