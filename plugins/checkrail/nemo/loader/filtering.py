"""The step that the filter adds on top of all its sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from lhotse.dataset.dataloading import get_world_size
from lhotse.lazy import LazyFilter
from nemo.utils.get_rank import is_global_rank_zero
from torch import distributed

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding
from checkrail.nemo.data.nemo_tokens import Example
from checkrail.nemo.loader.diagnostics import FilterDiagnostics


class FilteredExamples(LazyFilter):
    """The filter as NeMo's sampler sees it.

    Args:
        examples: The mix that NeMo's parsers made.
        diagnostics: What the mix's streams report to.
        alone: Whether the loader has no other source, so that a pass is an epoch.
        uncounted: The passes that the sampler makes before training.
        seed_pitfall: Takes the number of ranks, which Lightning may set only after this is built.
            None if there is no sampler.
    """

    def __init__(
        self,
        examples: Iterable[Example],
        diagnostics: FilterDiagnostics,
        alone: bool,
        uncounted: int,
        seed_pitfall: Callable[[int], Finding | None] | None,
    ) -> None:
        super().__init__(examples, always)
        self.diagnostics, self._seed_pitfall = diagnostics, seed_pitfall
        self.alone, self._passes = alone, -uncounted

    def __iter__(self) -> Iterator[Example]:
        diagnostics, number = self.diagnostics, self._passes
        self._passes += 1
        # perturb_speed makes three passes at once. One of them reports all three copies of a row.
        counted = number >= 0 and number % len(diagnostics.drop_rules.rules.speeds) == 0
        writes = (
            counted and diagnostics.dry_run is None and (diagnostics.streamed or is_first_rank())
        )
        if writes:
            diagnostics.writer.before_closing.add(diagnostics.count_pending)
        if self._seed_pitfall is not None:
            finding = self._seed_pitfall(get_world_size())
            if finding is not None:
                raise BadValueError(finding)
        examples = super().__iter__()
        try:
            while True:
                diagnostics.count_pending()
                diagnostics.writes = writes
                example = next(examples, None)
                if example is None:
                    break
                if diagnostics.admit(example):
                    yield example
        except Exception:
            if writes:
                diagnostics.writer.write()
            raise
        # Under a mix, NeMo may repeat a small source many times a second.
        if writes and (self.alone or number == 0):
            diagnostics.writer.write()


def always(example: Example) -> bool:
    return True


def is_first_rank() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return is_global_rank_zero()
