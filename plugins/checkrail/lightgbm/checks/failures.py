"""Add the cause to GPU failures that the preflight could not be sure of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lightgbm.basic import LightGBMError

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding
from checkrail.lightgbm import codes


class ExplainedError(CheckrailError, LightGBMError):
    """Handlers of LightGBM's error still catch it."""


@contextmanager
def explaining_gpu_errors(findings: Iterable[Finding]) -> Iterator[None]:
    """`findings` are the preflight's, among them those that `preflight_ignore` let pass."""
    try:
        yield
    except LightGBMError as cause:
        bitset = codes.CUDA_CATEGORY_BITSET
        ignored = [finding for finding in findings if finding.code == bitset.name]
        if ignored and re.search(r"\[CUDA] invalid argument .*tree_learner\.cu ", str(cause)):
            errors = [replace(finding, severity=bitset.level) for finding in ignored]
            raise ExplainedError(*errors) from cause
        match = re.search(r"bin size (\d+) cannot run on GPU", str(cause))
        if match:
            # https://github.com/lightgbm-org/LightGBM/issues/4082
            # Bundling counts too few bins for a feature whose commonest value is not zero.
            found = codes.GPU_TOO_MANY_BINS(
                place="a bundle of features",
                problem=f"It takes {int(match[1]):,} bins, past the GPU's 256.",
                remedy="Set enable_bundle to false, and max_bin to 255 or less.",
                value=int(match[1]),
            )
            raise ExplainedError(found) from cause
        raise
