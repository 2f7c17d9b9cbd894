"""`checkrail detectron2`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from checkrail.core.console.check_output import EXISTING_FILE, NEW_FILE, checking, json_option
from checkrail.core.console.progress import progress
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import NO_VALUE, Finding, error, info, printable
from checkrail.core.io.images import opened, orientation, upright_size
from checkrail.core.report import Report
from checkrail.detectron2.coco.lvis import FORMATS
from checkrail.detectron2.coco.packing import CocoSource
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.repair import write_repaired
from checkrail.detectron2.coco.shapes import MASK_FORMATS
from checkrail.detectron2.storage.cache import is_cached, replace_store, stores_folder
from checkrail.detectron2.storage.codec import Decoder
from checkrail.detectron2.storage.store import DamagedStoreError, Store
from checkrail.detectron2.storage.tidy import SUFFIX, remove_unused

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
    """Check COCO and LVIS files, and manage dataset stores."""


@group.command("check")
@click.argument("coco_json", type=EXISTING_FILE)
@click.option(
    "--image-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Also check that each image is in this folder, and has the size that the file gives.",
)
@click.option(
    "--mask-format",
    type=click.Choice(MASK_FORMATS),
    help="INPUT.MASK_FORMAT, if you train masks. What would stop that becomes an error.",
)
@_format_option
@json_option
def check_coco(
    coco_json: Path,
    image_root: Path | None,
    mask_format: str | None,
    file_format: str,
    as_json: bool,
) -> None:
    """Check every image, category and annotation of COCO_JSON."""
    with checking(as_json) as check:
        coco = CocoFile(coco_json, check.report, mask_format=mask_format, file_format=file_format)
        if image_root is not None:
            with progress("Checking images", len(coco.images), "image") as bar:
                for image_id, image in coco.images.items():
                    bar.update()
                    if found := _image_fault(
                        f"{coco_json}, image id {image_id}", image_root, *image[:3]
                    ):
                        check.report.add(found)
        if coco.only_crowds:
            problem = "marks every annotation as a crowd, so nothing can be trained or scored"
            remedy = "Set iscrowd to 0 on single objects."
            check.report.add(error("dataset-empty", coco_json, NO_VALUE, problem, remedy))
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


@group.command()
@click.argument("coco_json", type=EXISTING_FILE)
@click.option("--output", "-o", type=NEW_FILE, required=True, help="Write the corrected file here.")
@click.option("--skip-bad", is_flag=True, help="Leave out and list bad entries.")
@_format_option
@json_option
def repair(coco_json: Path, output: Path, skip_bad: bool, file_format: str, as_json: bool) -> None:
    """Write a copy of COCO_JSON that evaluates correctly, and list each change."""
    with checking(as_json) as check:
        if output.exists() and output.samefile(coco_json):
            problem, remedy = (
                "is the file to repair, which is never altered",
                "Choose another path.",
            )
            raise CheckrailError(error("bad-option", "--output", str(output), problem, remedy))
        report = Report(skip_bad=skip_bad)
        write_repaired(coco_json, output, report, file_format)
        check.report.merge(report)
        changed, removed = (
            report.counts["info", f"coco-{what}"] for what in ("changed", "removed")
        )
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
    with checking(as_json) as check:
        root = os.path.join(image_root, "") if file_format == "lvis" else image_root
        source = CocoSource(coco_json, root, skip_bad=skip_bad, file_format=file_format)
        store = (
            source.cached() if output is None else replace_store(output, source.write, Decoder())
        )
        check.report.merge(Report.from_plain(store.metadata["report"]))
        if output is None and not is_cached(store):
            remedy = "Point CHECKRAIL_CACHE at a folder that can be written, or give --output."
            place = stores_folder()
            raise CheckrailError(error("write-failed", place, NO_VALUE, "was not written", remedy))
        check.summary = {"path": str(store.path), "records": len(store), "bytes": store.size}
        check.text.append(_describe(store))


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
            remedy = "Opening it takes allow_pickle=True."
            check.report.add(info("needs-pickle", store_file, NO_VALUE, "holds pickles", remedy))
        check.summary = {"records": len(store), "bytes": store.size, "format": store.format}
        check.text.append(_describe(store))


@group.command()
@click.option("--clear", is_flag=True, help="Remove those that are not in use.")
def cache(clear: bool) -> None:
    """List the cached stores."""
    folder = stores_folder()
    # A build that was killed leaves a draft and no store.
    drafts = (
        folder / path.name[1:].rsplit(".", 2)[0] for path in folder.glob(f".*{SUFFIX}.*.part")
    )
    paths = sorted({*folder.glob(f"*{SUFFIX}"), *drafts})
    kept = 0
    for path in paths:
        try:
            click.echo(_describe(Store(path)))
        except CheckrailError:
            click.echo(f"{path}: unfinished or damaged")
        if clear and not remove_unused(path):
            kept += 1
            click.echo("  kept: it is in use, or it cannot be locked or removed here")
    click.echo(f"{'Removed' if clear else 'Found'} {len(paths) - kept} in {folder}")


def _image_fault(place: str, root: Path, name: str, height: int, width: int) -> Finding | None:
    if not (root / name).is_file():
        remedy = "Restore the file, or correct file_name."
        return error("missing-image", place, name, f"is not in {root}", remedy)
    try:
        with opened(root / name) as image:
            real, turned = upright_size(image), orientation(image) != 1
    except CheckrailError as refusal:
        return refusal.findings[0]
    if real == (height, width):
        return None
    problem = f"is listed as {width} x {height}, but loads as {real[1]} x {real[0]}"
    remedy = "Correct width and height, and check the labels against the image."
    if turned and real == (width, height):
        remedy = "detectron2 applies its EXIF rotation. Remove that, or label the turned image."
    return error("image-size", place, name, problem, remedy)


def _describe(store: Store) -> str:
    source = f", from {store.metadata['source']}" if "source" in store.metadata else ""
    return printable(f"{store.path}: {len(store):,} records, {store.size / 2**20:,.1f} MiB{source}")
