"""Each `check` command on a usual file, on ten times that, and on files past its limits."""

from __future__ import annotations

import json
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import measuring
from PIL import Image

FOLDER = measuring.SCRATCH / "readers"
MEMORY_CAP = 2**31
HUGE = 300 * 2**20

ROW = json.dumps({"audio_filepath": "a.wav", "duration": 3.5, "text": "mind the gap " * 8}) + "\n"


def written(name: str, text: str) -> Path:
    (path := FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def manifest(text: str) -> list[object]:
    return ["nemo", "check", written("manifest.json", text), "--no-audio"]


def coco(annotations: str) -> list[object]:
    image = {"id": 1, "file_name": "a.jpg", "width": 640, "height": 480}
    head = json.dumps({"images": [image], "categories": [{"id": 1, "name": "cell"}]})[:-1]
    return [
        "detectron2",
        "check",
        written("coco.json", f'{head}, "annotations": [{annotations}]}}'),
    ]


def boxes(count: int, category: int = 1) -> str:
    entry = {"image_id": 1, "category_id": category, "bbox": [1.5, 2.5, 30, 40]}
    return ",".join(json.dumps({"id": number, **entry}) for number in range(count))


def labels(text: str, names: str = "[cell]") -> list[object]:
    written("labels/a.txt", text)
    Image.new("RGB", (64, 64)).save(written("images/a.png", ""))
    return ["super-gradients", "check", written("data.yaml", f"train: images\nnames: {names}")]


def label_lines(count: int) -> str:
    return "".join(f"0 {number / count:.7f} 0.5 0.2 0.2\n" for number in range(count))


def table(text: str) -> list[object]:
    return ["lightgbm", "check", f"data={written('table.csv', text)}", "objective=focal"]


def table_lines(count: int) -> str:
    return "".join(f"{number % 2}{f',{number % 97}.25' * 20}\n" for number in range(count))


SOUND: dict[str, Callable[[int], list[object]]] = {
    "manifest rows": lambda count: manifest(ROW * count),
    "COCO annotations": lambda count: coco(boxes(count)),
    "YOLO label lines": lambda count: labels(label_lines(count)),
    "table rows": lambda count: table(table_lines(count)),
}
REFUSED: dict[str, Callable[[], list[object]]] = {
    "a million manifest lines that are not JSON": lambda: manifest('{"a": oops}\n' * 10**6),
    "a million annotations of no known category": lambda: coco(boxes(10**6, category=2)),
    "a million label lines in pixels": lambda: labels("0 320 240 128 96\n" * 10**6),
    "a million table rows of text": lambda: table("y,x\n" + "1,abc\n" * 10**6),
    "a manifest row of 300 MiB": lambda: manifest('{"text": "' + "a" * HUGE),
    "a polygon of 300 MiB": lambda: coco('{"segmentation": [[' + "1.5," * (HUGE // 4)),
    "a label file of 300 MiB": lambda: labels("0 " * (HUGE // 2)),
    "a table line of 300 MiB": lambda: table("y,x\n1,2\n" + "1," * (HUGE // 2)),
    "JSON nested a million deep": lambda: coco("[" * 10**6),
    "YAML nested a million deep": lambda: labels("", "[" * 10**6),
    "YAML of a million values": lambda: labels("", "[" + "a," * 10**6 + "]"),
}


def figures(command: list[object], status: int) -> tuple[str, int]:
    got = measuring.whole_process(["-m", "checkrail", *command], status)
    return f"{got['wall']:.1f} s, {got['peak']:,.0f} MB", int(got["lines"])


def scaling_rows() -> Iterator[list[str]]:
    for name, command in SOUND.items():
        yield [name, *(figures(command(count), 0)[0] for count in (10**5, 10**6))]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    measuring.table(["Sound input", "100,000", "1,000,000"], scaling_rows())
    rows = ([name, *figures(command(), 1)] for name, command in REFUSED.items())
    measuring.table(["Refused input", "Time and peak", "Lines printed"], rows)


if __name__ == "__main__":
    main()
