"""`checkrail detectron2`."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from pathlib import Path

import click

from checkrail.core.codes import WRITE_FAILED
from checkrail.core.console.check_output import EXISTING_FILE, NEW_FILE, checking, json_option
from checkrail.core.console.progress import progress
from checkrail.core.findings import printable
from checkrail.core.io.cache_folders import cache_folder
from checkrail.core.io.outputs import Output
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.images import image_fault
from checkrail.detectron2.coco.lvis import FORMATS
from checkrail.detectron2.coco.packing import CocoSource
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.repair import REPAIRED, write_repaired
from checkrail.detectron2.coco.shapes import MASK_FORMATS
from checkrail.detectron2.codes import DamagedStoreError
from checkrail.detectron2.framework import FRAMEWORK, setup_environment
from checkrail.detectron2.storage.codec import Decoder
from checkrail.detectron2.storage.locations import STORE, output_store
from checkrail.detectron2.storage.store import Store

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_format_option = click.option(
    "--format",
    "file_format",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    default="coco",
    show_default=True,
    help="The kind of annotation file.",
)


@click.group()
def group() -> None:
    """Check, repair and pack COCO and LVIS files."""


@group.command("check")
@click.argument("arguments", nargs=-1, metavar="COCO_JSON | --config-file CONFIG [KEY VALUE]...")
@click.option("--config-file", type=EXISTING_FILE, help="Check this config's datasets instead.")
@click.option(
    "--image-root",
    type=_FOLDER,
    help="Also check that each image is in this folder, and has the size that the file gives.",
)
@click.option(
    "--mask-format",
    type=click.Choice(MASK_FORMATS),
    help="INPUT.MASK_FORMAT, if you train masks. What would stop that becomes an error.",
)
@_format_option
@json_option
def check_data(
    arguments: tuple[str, ...],
    config_file: Path | None,
    image_root: Path | None,
    mask_format: str | None,
    file_format: str,
    as_json: bool,
) -> None:
    """Check every image, category and annotation of COCO_JSON, or all that a config names."""
    if config_file is not None:
        if image_root or mask_format or file_format != "coco":
            raise click.UsageError("The config gives the images' folders and the formats.")
        with checking(as_json) as check:
            FRAMEWORK.require()
            from checkrail.detectron2.checks.config_file import check_file

            setup_environment()
            check.summary = check_file(config_file, arguments, check.report)
            check.text += [f"{name}: {count:,} images" for name, count in check.summary.items()]
        return
    if len(arguments) != 1:
        raise click.UsageError("Give one COCO_JSON, or --config-file.")
    coco_json = EXISTING_FILE.convert(arguments[0], None, None)
    _check_coco(Path(str(coco_json)), image_root, mask_format, file_format, as_json)


def _check_coco(
    coco_json: Path,
    image_root: Path | None,
    mask_format: str | None,
    file_format: str,
    as_json: bool,
) -> None:
    with checking(as_json) as check:
        coco = CocoFile(
            coco_json,
            check.report,
            mask_format=mask_format,
            file_format=file_format,
            image_root=_as_root(image_root),
        )
        if image_root is not None:
            _check_images(coco, coco_json, image_root, check.report)
        if coco.only_crowds:
            check.report.add(
                codes.DATASET_EMPTY(
                    place=coco_json,
                    problem="Every annotation is a crowd, so nothing can be trained or scored.",
                    remedy="Set iscrowd to 0 on single objects.",
                )
            )
        counts = coco.annotations_by_category()
        check.summary = {
            "images": len(coco.images),
            "annotations": sum(counts),
            "names": [coco.categories[key] for key in coco.category_order],
            "annotations_by_category": counts,
        }
        check.text.append(
            f"{len(coco.images):,} images, {sum(counts):,} annotations, {len(counts):,} categories"
        )


def _check_images(coco: CocoFile, coco_json: Path, image_root: Path, report: Report) -> None:
    with progress("Checking images", len(coco.images), "image") as bar:
        for image_id, image in coco.images.items():
            bar.update()
            place = f"{coco_json}, image id {image_id}"
            fault = image_fault(place, image_root / image.file_name, image.height, image.width)
            if fault is not None:
                report.add(fault)


@group.command()
@click.argument("coco_json", type=EXISTING_FILE)
@click.option("--output", "-o", type=NEW_FILE, required=True, help="Write the corrected file here.")
@click.option("--skip-bad", is_flag=True, help="Leave out and list bad entries.")
@click.option(
    "--classes-of",
    type=EXISTING_FILE,
    help="Take the categories of this file, such as the training set's, matched by name.",
)
@click.option("--image-root", type=_FOLDER, help="Read sizes of 0 from the images in this folder.")
@_format_option
@json_option
def repair(
    coco_json: Path,
    output: Path,
    skip_bad: bool,
    classes_of: Path | None,
    image_root: Path | None,
    file_format: str,
    as_json: bool,
) -> None:
    """Write a copy of COCO_JSON that evaluates correctly, and list each change."""
    with _keeping_stdout_for(output), checking(as_json) as check:
        check.report.skip_bad = skip_bad
        inputs = [path for path in (coco_json, classes_of) if path is not None]
        with Output(output, REPAIRED, inputs).open() as file:
            root = _as_root(image_root)
            write_repaired(
                coco_json, file, check.report, file_format, image_root=root, classes_of=classes_of
            )
        changed = check.report.counts["info", codes.COCO_CHANGED.name]
        removed = check.report.counts["info", codes.COCO_REMOVED.name]
        check.summary = {"path": str(output), "changed": changed, "removed": removed}
        check.text.append(
            f"Wrote {output}: {changed:,} values changed, {removed:,} entries removed"
        )


@group.command()
@click.argument("coco_json", type=EXISTING_FILE)
@click.argument("image_root", type=click.Path(file_okay=False))
@click.option("--output", "-o", type=NEW_FILE, help="Write the store here, not in the cache.")
@click.option("--skip-bad", is_flag=True, help="Leave out and list bad entries.")
@_format_option
@json_option
def pack(
    coco_json: Path,
    image_root: str,
    output: Path | None,
    skip_bad: bool,
    file_format: str,
    as_json: bool,
) -> None:
    """Build the store of COCO_JSON ahead of training.

    Spell IMAGE_ROOT as training will, because the records hold it.
    """
    with _keeping_stdout_for(output), checking(as_json) as check:
        root = os.path.join(image_root, "") if file_format == "lvis" else image_root
        source = CocoSource(coco_json, root, skip_bad=skip_bad, file_format=file_format)
        if output is None:
            store = source.cached()
        else:
            store = output_store(source.write, Output(output, STORE, [coco_json]))
        check.report.merge(Report.from_plain(store.metadata["report"]))
        if output is None and not (store.entry and store.entry.is_cached):
            raise WRITE_FAILED.refusal(
                place=cache_folder(),
                problem="The store was not written to the cache.",
                remedy="Point CHECKRAIL_CACHE at a folder that can be written, or give --output.",
            )
        path = output.absolute() if output else store.path
        check.summary = {"path": str(path), "records": len(store), "bytes": store.size}
        check.text.append(_describe(path, store))


@group.command()
@click.argument("store_file", metavar="STORE", type=EXISTING_FILE)
@json_option
def verify(store_file: Path, as_json: bool) -> None:
    """Check the index and every record of STORE. Nothing in it is unpickled."""
    with checking(as_json) as check:
        store = Store(store_file, Decoder(inert=True))
        with progress("Verifying", len(store), "record") as bar:
            for number in range(len(store)):
                try:
                    store.read(number)
                except DamagedStoreError as damage:
                    check.report.add(damage.findings[0])
                bar.update()
        if store.metadata.get("pickled"):
            check.report.add(
                codes.HOLDS_PICKLES(
                    place=store_file,
                    problem="It holds pickles.",
                    remedy="Opening it takes allow_pickle=True.",
                )
            )
        check.summary = {"records": len(store), "bytes": store.size, "format": store.format}
        check.text.append(_describe(store.path, store))


def _as_root(folder: Path | None) -> str | None:
    """With the closing slash that LVIS's paths need."""
    return None if folder is None else os.path.join(folder, "")


def _keeping_stdout_for(output: Path | None) -> AbstractContextManager[object]:
    """With `--output /dev/stdout`, the report goes to stderr, as it would corrupt the result."""
    with suppress(OSError):
        if output is not None and os.path.samestat(output.stat(), os.fstat(sys.stdout.fileno())):
            return redirect_stdout(sys.stderr)
    return nullcontext()


def _describe(path: Path, store: Store) -> str:
    text = f"{path}: {len(store):,} records, {store.size / 2**20:,.1f} MiB"
    if "source" in store.metadata:
        text += f", from {store.metadata['source']}"
    return printable(text)
