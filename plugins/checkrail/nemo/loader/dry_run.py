"""Run the filter without a training run: it tells an observer of each row, and writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from nemo.collections.common.data.lhotse import dataloader
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo.utils import logging
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.report import Report
from checkrail.nemo.data.config_files import LoaderConfig, as_text
from checkrail.nemo.data.ctc import CtcFrames, Encode


@dataclass(frozen=True)
class DryRun:
    """Bad rows are left out and added to `report`, so that one pass finds them all."""

    tokenizer: TokenizerSpec | None = None
    reads_text: bool = False
    report: Report = field(default_factory=Report)
    on_row: Callable[..., None] = field(default=lambda *_: None)
    """Gets the `FilterDiagnostics`, the `Source`, the `Origin`, the example and its copies."""

    ctc: tuple[CtcFrames, Encode] | None = None


current_dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_running(dry_run: DryRun, loader: LoaderConfig, place: str) -> Iterator[DictConfig]:
    """Give the loader's config with NeMo's defaults. Filters built in the block run dry."""
    token = current_dry_run.set(dry_run)
    fixed = {"seed": 0, "shard_seed": 0, "max_open_streams": None, "concurrent_bucketing": False}
    try:
        with logging.temp_verbosity(logging.ERROR):
            yield dataloader.make_structured_with_schema_warnings(
                DictConfig(as_text({**loader, **fixed}))
            )
    except OmegaConfBaseException as cause:
        raise BAD_CONFIG.refusal(
            place=place,
            problem=f"NeMo does not take it ({' '.join(str(cause).split())}).",
            remedy="Correct that key.",
        ) from None
    finally:
        current_dry_run.reset(token)
