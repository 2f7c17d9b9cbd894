"""Add the cause to GPU failures that the preflight could not be sure of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lightgbm.basic import LightGBMError

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import VALUE, Finding, error


class ExplainedError(CheckrailError, LightGBMError):
    """Handlers of LightGBM's error still catch it."""


@contextmanager
def explained(findings: Iterable[Finding]) -> Iterator[None]:
    """`findings` are the preflight's."""
    try:
        yield
    except LightGBMError as cause:
        short = [replace(f, severity="error") for f in findings if f.code == "cuda-category-bitset"]
        if short and re.search(r"\[CUDA] invalid argument .*tree_learner\.cu ", str(cause)):
            raise ExplainedError(*short) from cause
        if match := re.search(r"bin size (\d+) cannot run on GPU", str(cause)):
            # Bundling counts too few bins for a feature whose commonest value is not zero.
            problem = f"takes {VALUE} bins, past the GPU's 256"
            remedy = "Set enable_bundle to false, max_bin to 255 and max_categories to 254 or less."
            found = error(
                "gpu-too-many-bins", "a bundle of features", int(match[1]), problem, remedy
            )
            raise ExplainedError(found) from cause
        raise
