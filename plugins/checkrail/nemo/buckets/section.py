"""The `checkrail` section of a loader, which `adopt` writes and the callback reads."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from checkrail.core.options import Options
from checkrail.nemo.buckets.config import read_bins, read_drop_share, read_sizes
from checkrail.nemo.buckets.known_batches import KnownBatches
from checkrail.nemo.data.config_files import LoaderConfig

SECTION = "checkrail"
PLAN_KEYS = ("bucket_duration_bins", "bucket_batch_size", "measured_for_bytes")
# Under Lhotse, `adopt` moves these to the filter.
ROW_KEYS = ("skip_bad", "verify_audio", "max_drop_share", "report_dir")


@dataclass(frozen=True)
class Section:
    plan: KnownBatches | None = None
    measured_for_bytes: int | None = None
    skip_bad: bool = False
    verify_audio: bool = True
    max_drop_share: float | None = None
    report_dir: Path | None = None

    @classmethod
    def of(cls, loader: LoaderConfig, place: str) -> Section:
        with Options(f"{place}.{SECTION}") as options:
            given = options.mapping("the section", loader.get(SECTION) or {})
            given = {key: value for key, value in given.items() if value is not None}
            options.only(given, PLAN_KEYS + ROW_KEYS)
            if loader.get("use_lhotse"):
                for key in given.keys() & ROW_KEYS:
                    options.refuse(
                        key,
                        given[key],
                        problem="Under Lhotse it is a key of the filter.",
                        remedy="Adopt the config again.",
                    )
            plan, memory, report_dir = None, None, None
            bins, sizes = given.get("bucket_duration_bins"), given.get("bucket_batch_size")
            if bins is not None or sizes is not None:
                caps = read_bins("bucket_duration_bins", bins, options)
                plan = KnownBatches(caps, read_sizes(sizes, caps, options))
            if given.get("measured_for_bytes") is not None:
                memory = options.integer("measured_for_bytes", given["measured_for_bytes"])
            if given.get("report_dir") is not None:
                report_dir = options.path("report_dir", given["report_dir"])
            return cls(
                plan,
                memory,
                options.flag("skip_bad", given.get("skip_bad", False)),
                options.flag("verify_audio", given.get("verify_audio", True)),
                read_drop_share(given, options),
                report_dir,
            )
