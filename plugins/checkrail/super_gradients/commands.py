"""`checkrail super-gradients`."""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

from checkrail.core.codes import MISSING_IMAGE
from checkrail.core.console.check_output import EXISTING_FILE, NEW_FILE, checking, json_option
from checkrail.core.console.plots import plot, plot_output
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, printable, quoted
from checkrail.core.io.outputs import Output
from checkrail.super_gradients import codes
from checkrail.super_gradients.class_balance import ClassCounts, balance_table
from checkrail.super_gradients.framework import FRAMEWORK
from checkrail.super_gradients.yolo.data_yaml import DataYaml

_MOST_NAMED_BARS = 80
_MOST_BARS = 2000
_ABSENT = {codes.NO_IMAGES.name, codes.NO_LABELS.name, MISSING_IMAGE.name}


@click.group()
def group() -> None:
    """Check YOLO-format detection data, and export a trained detector."""


@group.command("check")
@click.argument("data_yaml", type=click.Path(exists=True, path_type=Path))
@click.option("--plot", "plot_file", type=NEW_FILE, help="Draw the class balance (PNG, SVG, PDF).")
@json_option
def check_data(data_yaml: Path, plot_file: Path | None, as_json: bool) -> None:
    """Read every image and label that DATA_YAML names, and print the class balance.

    DATA_YAML may also be the folder of an export.
    """
    with checking(as_json) as check:
        data = DataYaml.read(data_yaml)
        output = None if plot_file is None else plot_output(plot_file, data.inputs())
        splits: dict[str, ClassCounts] = {}
        for split in data.splits:
            try:
                samples = data.samples(split, check.report, decode=True)
            except CheckrailError as refusal:
                check.report.add(_failure_of(split, refusal.findings[0]))
                continue
            counts = ClassCounts.of((sample.boxes for sample in samples), 0, len(data.names))
            boxes = counts.boxes_per_class.astype(int).tolist()
            empty = sum(len(sample.boxes) == 0 for sample in samples)
            splits[split] = counts
            check.summary[split] = {
                "images": len(samples),
                "background_images": empty,
                "boxes": sum(boxes),
                "names": data.names,
                "boxes_by_class": boxes,
            }
            check.text += [
                f"{split}: {len(samples):,} images ({empty:,} with no boxes), {sum(boxes):,} boxes",
                balance_table(counts, data.names),
            ]
            for name, count in zip(data.names, boxes, strict=True):
                if split == "train" and count == 0:
                    finding = codes.ABSENT_CLASS(
                        place=split,
                        problem=f"It has no box of the class {quoted(name)} to learn from.",
                        remedy="Add examples, or remove the class.",
                        value=name,
                    )
                    check.report.add(finding)
        if output is not None and splits:
            _plot_balance(output, splits, data.names)


@group.command("export")
@click.argument("checkpoint", type=EXISTING_FILE)
@click.option("--model", required=True, help="The architecture, such as yolo_nas_s.")
@click.option("--output", "-o", type=NEW_FILE, required=True, help="The ONNX file to write.")
@click.option("--image", type=EXISTING_FILE, help="Check on this image too, beside a made-up one.")
def export(checkpoint: Path, model: str, output: Path, image: Path | None) -> None:
    """Write CHECKPOINT as an ONNX file that takes an image and gives its boxes.

    The file is run in onnxruntime, and is written only if it gives the model's boxes.
    """
    FRAMEWORK.require()
    from checkrail.super_gradients.exporting.onnx_file import export_checkpoint

    for line in export_checkpoint(checkpoint, model, output, image):
        click.echo(printable(line))


def _failure_of(split: str, error: Finding) -> Finding:
    """Roboflow names a test split even where it exports none, and COCO's has no labels."""
    if split != "test" or error.code not in _ABSENT:
        return error
    return codes.TEST_SPLIT_SKIPPED(
        place=error.place,
        problem=f"{error.problem} The test split is skipped.",
        remedy=error.remedy,
    )


def _plot_balance(output: Output, splits: dict[str, ClassCounts], names: list[str]) -> None:
    boxes = {split: counts.boxes_per_class for split, counts in splits.items()}
    order = np.argsort(-np.sum(list(boxes.values()), axis=0), kind="stable")
    # More bars than this could not be told apart, and each takes time and memory.
    step = len(names) // _MOST_BARS + 1
    rows, order, thickness = np.arange(0, len(names), step), order[::step], 0.8 * step / len(splits)
    with plot(output, (8, 2 + 0.22 * min(len(names), _MOST_NAMED_BARS))) as axes:
        for number, (split, counts) in enumerate(boxes.items()):
            offset = (number + 0.5) * thickness - 0.4 * step
            axes.barh(rows + offset, counts[order], thickness, label=split)
        if len(names) <= _MOST_NAMED_BARS:
            axes.set_yticks(rows, [printable(names[c])[:40] for c in order])
        axes.invert_yaxis()
        axes.set(xlabel="boxes", ylabel="class, commonest first")
        axes.legend()
