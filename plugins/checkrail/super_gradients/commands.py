"""`checkrail super-gradients`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from checkrail.core.codes import MISSING_IMAGE
from checkrail.core.console.check_output import (
    EXISTING_FILE,
    NEW_FILE,
    Check,
    checking,
    json_option,
)
from checkrail.core.console.plots import plot_output
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, printable, quoted
from checkrail.core.io.outputs import Output
from checkrail.super_gradients import codes
from checkrail.super_gradients.balance.counts import ClassCounts, balance_table
from checkrail.super_gradients.framework import FRAMEWORK
from checkrail.super_gradients.pictures.balance_plot import draw_balance
from checkrail.super_gradients.yolo.data_yaml import DataYaml
from checkrail.super_gradients.yolo.splits import Sample

_ABSENT = {codes.NO_IMAGES.name, codes.NO_LABELS.name, MISSING_IMAGE.name}


@click.group()
def group() -> None:
    """Check YOLO-format detection data, and export a trained detector."""


@group.command("check")
@click.argument("data_yaml", type=click.Path(exists=True, path_type=Path))
@click.option("--plot", "plot_file", type=NEW_FILE, help="Draw the class balance (PNG, SVG, PDF).")
@click.option(
    "--samples",
    "samples_file",
    type=NEW_FILE,
    help="Draw augmented training images with their boxes (PNG, SVG, PDF). Needs SuperGradients.",
)
@json_option
def check_data(
    data_yaml: Path, plot_file: Path | None, samples_file: Path | None, as_json: bool
) -> None:
    """Read every image and label that DATA_YAML names, and print the class balance.

    DATA_YAML may also be the folder of an export.
    """
    with checking(as_json) as check:
        data = DataYaml.read(data_yaml)
        balance_output = samples_output = None
        if plot_file is not None:
            balance_output = plot_output(plot_file, data.inputs())
        if samples_file is not None:
            other_outputs = [] if plot_file is None else [plot_file]
            samples_output = plot_output(samples_file, [*data.inputs(), *other_outputs])
            # SuperGradients prints as it is imported, which must not end up in the JSON.
            with redirect_stdout(sys.stderr):
                FRAMEWORK.require()

        splits: dict[str, ClassCounts] = {}
        for split in data.splits:
            try:
                samples = data.samples(split, check.report, decode=True)
            except CheckrailError as refusal:
                check.report.add(_failure_of(split, refusal.findings[0]))
            else:
                splits[split] = _summarize(check, split, samples, data.names)

        if balance_output is not None and splits:
            draw_balance(balance_output, splits, data.names)
            check.text.append(f"Wrote {balance_output.path}")
        if samples_output is not None:
            _draw_samples_if_sound(check, samples_output, data)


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


def _summarize(check: Check, split: str, samples: list[Sample], names: list[str]) -> ClassCounts:
    counts = ClassCounts.of((sample.boxes for sample in samples), column=0, classes=len(names))
    boxes = counts.boxes_per_class.astype(int).tolist()
    empty = sum(len(sample.boxes) == 0 for sample in samples)
    check.summary[split] = {
        "images": len(samples),
        "background_images": empty,
        "boxes": sum(boxes),
        "names": names,
        "boxes_by_class": boxes,
    }
    check.text += [
        f"{split}: {len(samples):,} images ({empty:,} with no boxes), {sum(boxes):,} boxes",
        balance_table(counts, names),
    ]
    for name, count in zip(names, boxes, strict=True):
        if split == "train" and count == 0:
            finding = codes.ABSENT_CLASS(
                place=split,
                problem=f"It has no box of the class {quoted(name)} to learn from.",
                remedy="Add examples, or remove the class.",
                value=name,
            )
            check.report.add(finding)
    return counts


def _draw_samples_if_sound(check: Check, output: Output, data: DataYaml) -> None:
    if check.report.total("error"):
        check.text.append(f"{output.path} is not drawn, as training would refuse this data.")
        return
    from checkrail.super_gradients.pictures.sample_sheet import draw_samples

    draw_samples(output, data.path, data.names)
    check.text.append(f"Wrote {output.path}")
