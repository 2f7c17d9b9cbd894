"""From checked splits to the records that a caller gets."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from checkrail.core.codes import BAD_OPTION, TOO_LARGE
from checkrail.core.findings import printable
from checkrail.core.integers import checked_cast
from checkrail.detectron2 import codes
from checkrail.detectron2.callers import frames
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.records import Split
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets.datasets_file import Mix
from checkrail.detectron2.datasets.sources import part_names
from checkrail.detectron2.serialized_list import SerializedList, view_of
from checkrail.detectron2.serving.mixing import Drawing, MixedRecords, Pool

# If a mix is the only training set, its length only sets how many integers the sampler keeps.
_LENGTH_ALONE = 1024
_MOST_DRAWS_A_PASS = 2**28


def kept_records(split: Split) -> SerializedList:
    store, kept = split.store, checked_cast(np.flatnonzero(split.kept), np.uint32)
    counts = f"{len(kept)} images, after {len(store) - len(kept)} without usable annotations"
    logger.info(printable(f"{split.name}: {counts}, memory-mapped from {store.path}"))
    return view_of(store, kept if len(kept) < len(store) else None)


def mixed(name: str, mix: Mix, splits: Mapping[str, Split], needs: Needs) -> MixedRecords:
    """Each part is filtered first, so that the ratios hold for what is left."""
    parts = [splits[part] for part in part_names(name)]
    drawing = _drawing(name, mix, needs)
    ratios = np.array([part.ratio for part in mix.parts]) / max(part.ratio for part in mix.parts)
    pools = []
    for number, (part, split) in enumerate(zip(mix.parts, parts, strict=True)):
        share = ratios[number] / ratios.sum()
        logger.info(printable(f"{name}: {share:.1%} of the draws are from {split.name}"))
        factors = _factors(split, part.repeat_threshold, needs)
        groups = [np.ones(len(factors), bool)]
        if drawing.run > 1 and needs.groups_by_aspect:
            groups = _aspect_groups(name, split)
        for group in groups:
            images = np.flatnonzero(group).astype(np.uint32)
            own_share = share * factors[group].sum() / factors.sum()
            pools.append(Pool(number, images, factors[group].astype(np.float32), own_share))
    # Beside other names, a mix counts for its images, as their lists would.
    length = sum(int(split.kept.sum()) for split in parts)
    if needs.total_batch_size is not None and len(needs.train) == 1:
        length = _LENGTH_ALONE
    return MixedRecords(list(map(kept_records, parts)), pools, drawing, length, mix.source_field)


def _aspect_groups(name: str, split: Split) -> list[NDArray[np.bool_]]:
    """detectron2's loader fills one batch with wide images, and another with the rest."""
    height, width = split.summary.sizes[split.kept].T
    if not height.all():
        raise codes.MIX_USE.refusal(
            place=name,
            problem=f"{split.name} has records with no size, to group by aspect ratio.",
            remedy="Give them height and width, or turn off ASPECT_RATIO_GROUPING.",
        )
    return [group for group in (width > height, width <= height) if group.any()]


def _drawing(name: str, mix: Mix, needs: Needs) -> Drawing:
    from detectron2.utils import comm

    rank, ranks = comm.get_rank(), comm.get_world_size()
    if needs.total_batch_size is None:
        if mix.batch_by_source:
            raise codes.MIX_USE.refusal(
                place=name,
                problem="It has batch_by_source, but here its loader's batches are not known.",
                remedy="Name it in the config of build_detection_train_loader. For a loader that "
                "groups by source_field itself, remove batch_by_source.",
            )
        # Only one rank may be calling, so the ranks cannot agree on a seed.
        return Drawing(torch.initial_seed() + rank, has_epochs=True)
    run = 1
    if mix.batch_by_source:
        if not frames.can_see_retries():
            raise codes.MIX_USE.refusal(
                place=name,
                problem="It has batch_by_source, but this detectron2's MapDataset does not show "
                "when it reads again for a mapper that returned None.",
                remedy="Remove batch_by_source, and group by source_field in a loader of your own.",
            )
        run = max(needs.total_batch_size // ranks, 1)
    seed = int(comm.shared_random_seed())
    return Drawing(seed, rank, ranks, run, workers_fill_batches=not needs.groups_by_aspect)


def _factors(split: Split, threshold: float | None, needs: Needs) -> NDArray[np.float64]:
    if threshold is not None and not split.summary.annotated:
        raise BAD_OPTION.refusal(
            place=split.name,
            problem="It has no annotations to count classes in.",
            remedy="Remove its repeat_threshold.",
        )
    if threshold is None and needs.sampler == "RepeatFactorTrainingSampler":
        threshold = needs.repeat_threshold
    factors = split.summary.repeat_factors(split.kept, threshold or 0)
    if not factors.sum() <= _MOST_DRAWS_A_PASS:
        raise TOO_LARGE.refusal(
            place=split.name,
            problem=f"The threshold {threshold:g} makes a pass of {factors.sum():.3g} draws.",
            remedy="Give a share of the images, such as 0.001.",
            value=threshold,
        )
    return factors
