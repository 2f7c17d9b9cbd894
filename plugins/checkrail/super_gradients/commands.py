"""`checkrail super-gradients`."""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

from checkrail.core.console.check_output import EXISTING_FILE, NEW_FILE, checking, json_option
from checkrail.core.console.plots import plot
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import VALUE, printable, warning
from checkrail.super_gradients.class_balance import ClassCounts, balance_table
from checkrail.super_gradients.yolo.data_yaml import DataYaml

_MOST_NAMED_BARS = 80


@click.group()
def group() -> None:
    """Check YOLO-format detection data."""


@group.command("check")
@click.argument("data_yaml", type=EXISTING_FILE)
@click.option("--plot", "plot_file", type=NEW_FILE, help="Draw the class balance (PNG, SVG, PDF).")
@json_option
def check_data(data_yaml: Path, plot_file: Path | None, as_json: bool) -> None:
    """Read every image and label that DATA_YAML names, and print the class balance."""
    with checking(as_json) as check:
        data = DataYaml.read(data_yaml)
        splits: dict[str, ClassCounts] = {}
        for split in data.splits:
            try:
                samples = data.samples(split, check.report, decode=True)
            except CheckrailError as refusal:
                (finding,) = refusal.findings
                # Roboflow names a test split even where it exports none.
                check.report.add(finding if split != "test" else finding.as_warning("Skipped."))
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
                    problem, remedy = (
                        f"has no box of the class {VALUE}",
                        "Add examples, or remove the class.",
                    )
                    check.report.add(warning("absent-class", split, name, problem, remedy))
        if plot_file is not None and splits:
            _plot_balance(plot_file, splits, data.names)


def _plot_balance(path: Path, splits: dict[str, ClassCounts], names: list[str]) -> None:
    boxes = {split: counts.boxes_per_class for split, counts in splits.items()}
    order = np.argsort(-np.sum(list(boxes.values()), axis=0), kind="stable")
    rows, thickness = np.arange(len(names)), 0.8 / len(splits)
    with plot(path, (8, 2 + 0.22 * min(len(names), _MOST_NAMED_BARS))) as axes:
        for number, (split, counts) in enumerate(boxes.items()):
            offset = (number + 0.5) * thickness - 0.4
            axes.barh(rows + offset, counts[order], thickness, label=split)
        if len(names) <= _MOST_NAMED_BARS:
            axes.set_yticks(rows, [printable(names[c])[:40] for c in order])
        axes.invert_yaxis()
        axes.set(xlabel="boxes", ylabel="class, commonest first")
        axes.legend()
