"""Run the filter without a training run: it tells an observer of each row, and writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from nemo.collections.common.data.lhotse import dataloader
from nemo.utils import logging
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.report import Report
from checkrail.nemo.data.config_files import as_text
from checkrail.nemo.data.ctc import CtcFrames, Encode


@dataclass(frozen=True)
class Rehearsal:
    """Bad rows are left out and added to `report`, so that one pass finds them all."""

    tokenizer: Any = None
    reads_text: bool = False
    report: Report = field(default_factory=Report)
    on_row: Callable[..., None] = field(default=lambda *_: None)
    """Gets the filter's `Accounts`, the `Source`, the `Origin`, the example and its copies."""

    ctc: tuple[CtcFrames, Encode] | None = None


current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearsing(rehearsal: Rehearsal, loader: Mapping[str, Any], place: str) -> Iterator[DictConfig]:
    """Give the loader's config with NeMo's defaults. Filters built in the block only rehearse."""
    token = current.set(rehearsal)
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
        current.reset(token)
