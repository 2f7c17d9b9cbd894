"""A sampler that repeats images of rare classes and still shows every image."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from super_gradients.dataset_interfaces import HasClassesInformation
from super_gradients.training.datasets.samplers.class_balanced_sampler import ClassBalancer
from torch import distributed
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.distributed import DistributedSampler

from checkrail.core.codes import TOO_LARGE
from checkrail.core.findings import quoted
from checkrail.core.integers import partition
from checkrail.core.options import Options
from checkrail.super_gradients import codes
from checkrail.super_gradients.balance import factors as repeats
from checkrail.super_gradients.balance.counts import ClassCounts, Floats, balance_table
from checkrail.super_gradients.balance.dataset_classes import (
    boxes_by_image,
    checked_names,
    share_draws,
)
from checkrail.super_gradients.run.start import start_run
from checkrail.super_gradients.run.stock_callers import epoch_contexts

logger = logging.getLogger(__name__)

_INDICES_PER_BLOCK = 65536
# An epoch's order is held in memory, at 8 bytes a draw.
_MAX_DRAWS = 2**28
_MAX_SEED = 2**64 - 1


class RepeatFactorSampler(DistributedSampler):
    """Repeats images of rare classes, and still shows every image. Replaces `ClassBalancedSampler`.

    An image's factor is that of its rarest class,
    `max(1, (oversample_threshold / frequency) ** oversample_aggressiveness)`, and an epoch holds it
    that often, rounded up or down. Every epoch has the same length, and ranks take equal shares of
    one seeded order.

    Args:
        dataset: A `DetectionDataset`, or any other that has `HasClassesInformation`, or a
            `ConcatDataset` or `Subset` of them.
        precomputed_factors_file: Factors that stock's `ClassBalancer` wrote, to use instead.
        oversample_threshold: The frequency below which a class is repeated. By default, the median.
        oversample_aggressiveness: The exponent above.
        num_samples: The length of an epoch over all ranks. By default, the sum of the factors.
            A shorter epoch keeps the balance, and so leaves out some images.
        generator: A torch generator whose initial seed stands for `seed`.
        mode: What frequency means. "image": the share of images with the class. "instance": its
            boxes per image. "irfs": the geometric mean of its shares of images and of boxes.
        max_repeat: The cap on a factor, relative to the least factor.
        shuffle: Whether to shuffle each epoch.
        seed: The seed, which must be equal on all ranks. By default, 0.
        num_replicas: The number of ranks. By default, that of the process group.
        rank: This process's rank. By default, that in the process group.
        min_samples: The least length of an epoch, as stock's loader option of that name.

    Examples:
        >>> from checkrail.super_gradients import CheckedYoloDataset
        >>> dataset = CheckedYoloDataset("data", "train/images", "train/labels", classes=3)
        >>> len(RepeatFactorSampler(dataset)) > len(dataset)
        True
    """

    epoch: int

    def __init__(
        self,
        dataset: HasClassesInformation | None = None,
        precomputed_factors_file: str | None = None,
        oversample_threshold: float | None = None,
        oversample_aggressiveness: float = 0.5,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        mode: str = "image",
        max_repeat: float = 10.0,
        shuffle: bool = True,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        min_samples: int = 0,
    ) -> None:
        group_size, group_rank = _process_group()
        if num_replicas is None:
            num_replicas = group_size
        if rank is None:
            rank = group_rank
        with Options("RepeatFactorSampler") as options:
            options.choice("mode", mode, repeats.MODES)
            if oversample_threshold is not None:
                options.number("oversample_threshold", oversample_threshold, minimum=0, maximum=1e9)
            options.number("oversample_aggressiveness", oversample_aggressiveness, minimum=0)
            options.number("max_repeat", max_repeat, minimum=1, maximum=1e9)
            options.flag("shuffle", shuffle)
            num_replicas = options.integer(
                "num_replicas", num_replicas, minimum=1, maximum=_MAX_DRAWS
            )
            rank = options.integer("rank", rank, maximum=num_replicas - 1)
            if num_samples is not None:
                num_samples = options.integer(
                    "num_samples", num_samples, minimum=1, maximum=_MAX_DRAWS
                )
            min_samples = options.integer(
                "min_samples", min_samples, maximum=num_samples or _MAX_DRAWS
            )
            seed = _seed(seed, generator, options)
            if precomputed_factors_file is None:
                names = checked_names(dataset, options)
            else:
                rarities = _read_factors(precomputed_factors_file, dataset, options)

        if precomputed_factors_file is None:
            counts = ClassCounts.of(*boxes_by_image(dataset), len(names))
            by_class = repeats.class_rarities(counts, mode, oversample_threshold)
            rarities = repeats.image_rarities(counts, by_class)
            least = repeats.least_rarity(counts, rarities, oversample_threshold)
            exponent = float(oversample_aggressiveness)
        else:
            counts, least, exponent = None, rarities.min(), 1.0
        factors = repeats.uncapped_factors(rarities, exponent, least, max_repeat)
        self.repeat_factors = np.minimum(factors, max_repeat)

        super().__init__(range(len(factors)), num_replicas, rank, shuffle=shuffle, seed=seed)
        self.dataset = dataset
        wanted = num_samples or max(round(float(self.repeat_factors.sum())), min_samples)
        if wanted > _MAX_DRAWS:
            raise TOO_LARGE.refusal(
                place="RepeatFactorSampler",
                problem=f"An epoch would have {wanted:,} draws, and the limit is {_MAX_DRAWS:,}.",
                remedy="Lower max_repeat or oversample_aggressiveness, or give num_samples.",
                value=wanted,
            )
        self.num_samples = math.ceil(wanted / num_replicas)
        self.total_size = self.num_samples * num_replicas
        self._expected = repeats.expected_draws(self.repeat_factors, self.total_size)
        self._epoch_was_set = False
        self._passes_by_epoch: Counter[int] = Counter()
        trained = share_draws(dataset, self._expected)
        if rank == 0:
            self._warn_of_limits(factors, max_repeat)
            table = ""
            if counts is not None:
                table = balance_table(counts, names, trained)
            message = "RepeatFactorSampler: %d draws an epoch from %d images\n%s"
            logger.info(message, self.total_size, len(factors), table)

    def set_epoch(self, epoch: int) -> None:
        self._epoch_was_set = True
        super().set_epoch(epoch)

    def __len__(self) -> int:
        # The trainer asks before it starts the workers, whose seeds a resumed run must change.
        start_run()
        return super().__len__()

    def __iter__(self) -> Iterator[int]:
        # This is a generator, so an iterator that the loader discards unused costs no epoch.
        start_run()
        # Another sampler may have been built on the same dataset since.
        share_draws(self.dataset, self._expected)
        epoch, earlier_passes = self._position()
        self.epoch = epoch + 1
        rng = np.random.default_rng([self.seed, epoch, earlier_passes])
        draws = repeats.draw(self._expected, self.total_size, rng)
        order = np.repeat(np.arange(len(draws)), draws)
        if self.shuffle:
            rng.shuffle(order)
        share = order[self.rank :: self.num_replicas]
        for block in partition(len(share), len(share) // _INDICES_PER_BLOCK + 1):
            yield from share[block.start : block.stop].tolist()

    def _position(self) -> tuple[int, int]:
        """The epoch to draw, and the number of passes that it has had already.

        3.7.1 calls `set_epoch` only under DDP, so a resumed run would start again at epoch 0.
        The epoch is therefore read from the SuperGradients trainer that is drawing, if one is.
        https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/sg_trainer/sg_trainer.py#L1528
        """
        for context in epoch_contexts():
            epoch = context.epoch
            if sampler_of(context.train_loader) is self:
                return epoch, 0
            if not self._epoch_was_set:
                # A wrapper hides this sampler, and may pass over it several times in an epoch.
                self._passes_by_epoch[epoch] += 1
                return epoch, self._passes_by_epoch[epoch] - 1
        return self.epoch, 0

    def _warn_of_limits(self, factors: Floats, max_repeat: float) -> None:
        capped = int((factors > max_repeat).sum())
        if capped:
            finding = codes.REPEAT_CAPPED(
                place="RepeatFactorSampler",
                problem=(
                    f"It capped {capped:,} images at {max_repeat:g} repeats, "
                    f"from up to {factors.max():.4g}."
                ),
                remedy="For more balance among the rarest classes, raise max_repeat.",
                value=factors.max(),
            )
            logger.warning("%s", finding)
        needed = repeats.shortest_full_epoch(self.repeat_factors)
        if self.total_size < needed:
            finding = codes.SHORT_EPOCH(
                place="RepeatFactorSampler",
                problem=(
                    f"An epoch of {self.total_size:,} draws keeps the balance, and so cannot "
                    f"show all {len(factors):,} images. Each epoch leaves out other ones."
                ),
                remedy=f"To see them all, leave out num_samples or raise it to {needed:,}.",
                value=self.total_size,
            )
            logger.warning("%s", finding)


def sampler_of(loader: DataLoader | None) -> Sampler | None:
    """The sampler that a DataLoader draws from, directly or through its batch sampler."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is not None:
        return getattr(batch_sampler, "sampler", None)
    return getattr(loader, "sampler", None)


def _process_group() -> tuple[int, int]:
    """The number of ranks, and this process's rank."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(), distributed.get_rank()
    return 1, 0


def _seed(seed: object, generator: object, options: Options) -> int:
    if generator is None:
        return options.integer("seed", 0 if seed is None else seed, maximum=_MAX_SEED)
    if seed is not None:
        options.refuse(
            "seed",
            seed,
            problem=f"{quoted(seed)} conflicts with generator.",
            remedy="Give one of the two.",
        )
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    options.refuse(
        "generator",
        generator,
        problem=f"{quoted(generator)} is no torch.Generator.",
        remedy="Give seed in its place.",
    )
    return 0


def _read_factors(given: object, dataset: Dataset | None, options: Options) -> Floats:
    name = "precomputed_factors_file"
    path = str(options.path(name, given))
    remedy = "Write it with ClassBalancer.precompute_sample_repeat_factors for this dataset."
    try:
        factors = np.array(ClassBalancer.from_precomputed_sample_repeat_factors(path))
    except (OSError, ValueError, TypeError, OverflowError) as cause:
        options.refuse(
            name, path, problem=f"{quoted(path)} cannot be read ({cause}).", remedy=remedy
        )
        return np.ones(1)
    if len(factors) == 0 or (dataset is not None and len(factors) != len(dataset)):
        options.refuse(
            name,
            path,
            problem=f"{quoted(path)} has {len(factors):,} factors, not one for each image.",
            remedy=remedy,
        )
    # Written so that NaN fails too.
    is_invalid = ~(factors >= 1)
    if is_invalid.any():
        image = int(np.argmax(is_invalid))
        options.refuse(
            f"{name}[{image}]",
            factors[image],
            problem=f"{factors[image]:g} is not 1 or more.",
            remedy=remedy,
        )
    # Stock's factors can overflow, and infinity relative to infinity is NaN.
    return np.minimum(factors, np.finfo(np.float64).max)
