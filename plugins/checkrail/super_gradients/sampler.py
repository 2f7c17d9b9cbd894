"""A sampler that repeats images of rare classes and still shows every image."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from super_gradients.dataset_interfaces import HasClassesInformation
from super_gradients.training.datasets.samplers.class_balanced_sampler import ClassBalancer
from torch import distributed
from torch.utils.data.distributed import DistributedSampler

from checkrail.core.callers import variables_of_callers
from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, warning
from checkrail.core.integers import partition
from checkrail.core.options import Options
from checkrail.super_gradients import class_balance
from checkrail.super_gradients.dataset_classes import boxes_by_image, checked_names

logger = logging.getLogger(__name__)

_INDICES_PER_BLOCK = 65536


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
        generator: A torch generator whose initial seed stands for `seed`.
        mode: What frequency means. "image": the share of images with the class. "instance": its
            boxes per image. "irfs": the geometric mean of its shares of images and of boxes.
        max_repeat: The cap on a factor.
        shuffle: Whether to shuffle each epoch.
        seed: The seed, which must be equal on all ranks. By default, 0.
        num_replicas: The number of ranks. By default, that of the process group.
        rank: This process's rank. By default, that in the process group.
        min_samples: The least length of an epoch, as stock's loader option of that name.

    Example:
        >>> from checkrail.super_gradients import CheckedYoloDataset
        >>> dataset = CheckedYoloDataset("data", "train/images", "train/labels", classes=3)
        >>> len(RepeatFactorSampler(dataset)) > len(dataset)
        True
    """

    epoch: int
    # Whether the epoch was set from outside, or has been compared with a trainer's.
    _epoch_known = False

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
        _refuse_stocks_min_samples()
        grouped = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if grouped else 1
        if rank is None:
            rank = distributed.get_rank() if grouped else 0
        with Options("RepeatFactorSampler") as options:
            options.choice("mode", mode, class_balance.MODES)
            if oversample_threshold is not None:
                options.number("oversample_threshold", oversample_threshold, minimum=0)
            options.number("oversample_aggressiveness", oversample_aggressiveness, minimum=0)
            options.number("max_repeat", max_repeat, minimum=1)
            options.flag("shuffle", shuffle)
            num_replicas = options.integer("num_replicas", num_replicas, minimum=1)
            rank = options.integer("rank", rank, maximum=num_replicas - 1)
            if num_samples is not None:
                num_samples = options.integer("num_samples", num_samples, minimum=1)
            min_samples = options.integer("min_samples", min_samples, maximum=num_samples)
            if seed is not None and generator is not None:
                options.refuse("seed", seed, "conflicts with generator", "Give one of the two.")
            if seed is None:
                seed = 0 if generator is None else generator.initial_seed()
            seed = options.integer("seed", seed)
            if precomputed_factors_file is not None:
                factors = _read_factors(precomputed_factors_file, dataset, options)
            else:
                names = checked_names(dataset, options)

        counts = None
        if precomputed_factors_file is None:
            counts = class_balance.ClassCounts.of(*boxes_by_image(dataset), len(names))
            by_class = class_balance.class_factors(
                counts, mode, oversample_threshold, oversample_aggressiveness
            )
            factors = class_balance.image_factors(counts, by_class)
        self.repeat_factors = np.minimum(factors, max_repeat)

        super().__init__(range(len(factors)), num_replicas, rank, shuffle=shuffle, seed=seed)
        self.dataset = dataset
        length = float(self.repeat_factors.sum())
        if factors.max() > max_repeat:
            # Repeats that all images share add length and no balance.
            length /= float(self.repeat_factors.min())
        wanted = num_samples or max(round(length), min_samples)
        self.num_samples = -(-wanted // num_replicas)
        self.total_size = self.num_samples * num_replicas
        self._expected = class_balance.expected_draws(self.repeat_factors, self.total_size)
        if rank == 0:
            self._warn_of_limits(factors, max_repeat)
            table = (
                "" if counts is None else class_balance.balance_table(counts, names, self._expected)
            )
            message = "RepeatFactorSampler: %d draws an epoch from %d images\n%s"
            logger.info(message, self.total_size, len(factors), table)

    def set_epoch(self, epoch: int) -> None:
        self._epoch_known = True
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator which the loader discards unused takes no epoch.
        epoch = self._trainer_epoch()
        epoch = self.epoch if epoch is None else epoch
        self.epoch = epoch + 1
        rng = np.random.default_rng([self.seed, epoch])
        draws = class_balance.draw(self._expected, self.total_size, rng)
        order = np.repeat(np.arange(len(draws)), draws)
        if self.shuffle:
            rng.shuffle(order)
        share = order[self.rank :: self.num_replicas]
        for block in partition(len(share), len(share) // _INDICES_PER_BLOCK + 1):
            yield from share[block.start : block.stop].tolist()

    def _trainer_epoch(self) -> int | None:
        """The epoch of the SuperGradients trainer that is drawing from this sampler, if any.

        3.7.1 calls `set_epoch` only under DDP, so a resumed run would start again at epoch 0.
        """
        epochs = []
        for variables in variables_of_callers("super_gradients.training", "context"):
            context = variables.get("context")
            epoch: int | None = getattr(context, "epoch", None)
            if sampler_of(getattr(context, "train_loader", None)) is self:
                return epoch
            if epoch is not None:
                epochs.append(epoch)
        if epochs and not self._epoch_known:
            self._epoch_known = True
            if epochs[0] > 0:
                problem = f"starts again from its first order, in the trainer's epoch {VALUE}"
                remedy = "Add SamplerEpochCallback(sampler) to phase_callbacks."
                place = "RepeatFactorSampler"
                logger.warning("%s", warning("epoch-replayed", place, epochs[0], problem, remedy))
        return None

    def _warn_of_limits(self, factors: class_balance.Floats, max_repeat: float) -> None:
        place = "RepeatFactorSampler"
        if capped := int((factors > max_repeat).sum()):
            problem = f"capped {capped:,} images at {max_repeat:g} repeats, from up to {VALUE}"
            remedy = "Lower oversample_threshold or oversample_aggressiveness, or raise max_repeat."
            logger.warning("%s", warning("repeat-capped", place, factors.max(), problem, remedy))
        if self.total_size < len(factors):
            problem = f"cannot show all {len(factors):,} images in an epoch of {VALUE} draws"
            remedy = "Leave out num_samples to see each image in every epoch."
            logger.warning("%s", warning("short-epoch", place, self.total_size, problem, remedy))
        meant = float(self.repeat_factors.max() / self.repeat_factors.min())
        reached = float(self._expected.max() / self._expected.min())
        needed = round(float(self.repeat_factors.sum() / self.repeat_factors.min()))
        if self.total_size < needed and round(reached, 1) < round(meant, 1):
            problem = (
                f"must show every image in {VALUE} draws, so the rarest comes up {reached:.1f} "
                f"times as often as the commonest, not {meant:.1f} times"
            )
            remedy = f"Leave out num_samples, or raise it to {needed:,}."
            logger.warning("%s", warning("less-balance", place, self.total_size, problem, remedy))


def sampler_of(loader: Any) -> Any:
    """The sampler that a DataLoader draws from, directly or through its batch sampler."""
    holder = getattr(loader, "batch_sampler", None)
    return getattr(loader if holder is None else holder, "sampler", None)


def _refuse_stocks_min_samples() -> None:
    """Stock hands `min_samples` to torch's DataLoader beside any sampler, which is a TypeError."""
    for variables in variables_of_callers("super_gradients.training.dataloaders", "sampler_name"):
        if "min_samples" in (params := variables["dataloader_params"]):
            place, problem = "dataloader_params, min_samples", "cannot stand beside a sampler"
            remedy = (
                "Move it into the sampler's options. The Roboflow loader always adds it, so there "
                "set train_dataloader to balanced_roboflow_train."
            )
            raise BadValueError(error("bad-option", place, params["min_samples"], problem, remedy))


def _read_factors(path: str, dataset: Any, options: Options) -> class_balance.Floats:
    name = "precomputed_factors_file"
    remedy = "Write it with ClassBalancer.precompute_sample_repeat_factors for this dataset."
    try:
        factors = np.array(ClassBalancer.from_precomputed_sample_repeat_factors(path))
    except (OSError, ValueError, TypeError) as cause:
        options.refuse(name, path, f"cannot be read ({cause})", remedy)
        return np.ones(1)
    if len(factors) == 0 or (dataset is not None and len(factors) != len(dataset)):
        options.refuse(name, path, f"has {len(factors)} factors, not one for each image", remedy)
    for image in np.flatnonzero(~(factors >= 1))[:1]:
        options.refuse(f"{name}[{image}]", factors[image], "is not 1 or more", remedy)
    return factors
