"""Count the rows that Lhotse's `drop_last` leaves over. It loses a part batch in every bucket."""

from __future__ import annotations

from dataclasses import dataclass

from lhotse import CutSet
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from checkrail.nemo import codes
from checkrail.nemo.loader.diagnostics import FilterDiagnostics, Source
from checkrail.nemo.loader.filtering import FilteredExamples
from checkrail.nemo.loader.graph import nodes
from checkrail.nemo.loader.streams import Stream
from checkrail.nemo.loader.tally import KEPT
from checkrail.nemo.run.trainer_settings import gathered

REASON = "drop-last"


@dataclass
class LeftOver:
    diagnostics: FilterDiagnostics
    source: Source
    delivered: int = 0

    @classmethod
    def of(cls, loader: DataLoader) -> LeftOver | None:
        """None unless the sampler drops rows, runs in this process, and has just one source."""
        if not getattr(loader.sampler, "drop_last", False):
            return None
        found = list(nodes(loader.sampler))
        sources = {node.source for node in found if isinstance(node, Stream)}
        filters = [node for node in found if isinstance(node, FilteredExamples)]
        if len(sources) != 1 or not filters[0].alone:
            return None
        counter = cls(filters[0].diagnostics, sources.pop())
        loader.sampler.map(counter._count)
        return counter

    def end_epoch(self, trainer: Trainer) -> None:
        delivered, self.delivered = sum(gathered(trainer, self.delivered)), 0
        read = self.source.last_pass
        if not trainer.is_last_batch or not trainer.is_global_zero or KEPT not in read.rows:
            return
        rows = read.rows[KEPT] + read.rows.get(codes.CTC_ZERO_LOSS.name, 0) - delivered
        if rows > 0:
            seconds = rows * read.seconds[KEPT] / read.rows[KEPT]
            self.diagnostics.writer.count(self.source.name, KEPT, -seconds, rows=-rows)
            self.diagnostics.writer.count(self.source.name, REASON, seconds, rows=rows)
            self.diagnostics.writer.write()

    def _count(self, batch: CutSet) -> CutSet:
        self.delivered += len(batch)
        return batch
