"""Compile a program with Triton, which CUDA builds of torch bring on Linux, as one kernel."""

from __future__ import annotations

import linecache
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from checkrail.lightgbm.formulas.program import ARITHMETIC, Program

BLOCK = 256

SPELLING = {
    **ARITHMETIC,
    **{op: f"tl.{op}({{}})" for op in ("exp", "log", "sqrt", "sin", "cos", "floor")},
    # A literal would be rounded to 32 bits.
    "const": "tl.load(constants + {})",
    "label": "tl.load(labels + i, inside, 0).to(tl.float64)",
    "score": "tl.load(scores + {} * rows + i, inside, 0).to(tl.float64)",
    "where": "tl.where({}, {}, {})",
    "peak": "tl.where({0} < {1}, {1}, {0})",
}


def run(program: Program, scores: Tensor, labels: Tensor) -> Tensor:
    """`scores` is [output, row], and the result [result, row]."""
    rows = len(labels)
    results = torch.empty(len(program.results), rows, dtype=torch.float32, device=scores.device)
    # A blocking copy would wait for the chunk before this one.
    constants = torch.tensor([*program.constants, 0], dtype=torch.float64)
    constants = constants.to(scores.device, non_blocking=scores.is_cuda)
    launch = kernel(program)[(triton.cdiv(rows, BLOCK),)]
    # Triton launches on the current device. -1 changes nothing.
    with torch.cuda.device(scores.device if scores.is_cuda else -1):
        launch(scores.contiguous(), labels.contiguous(), constants, results, rows)
    return results


def kernel(program: Program) -> triton.JITFunction:
    constants, steps, results = program.lines(SPELLING)
    stores = [
        f"tl.store(results + {number} * rows + i, {name}.to(tl.float32), inside)"
        for number, name in enumerate(results)
    ]
    body = [
        f"i = tl.program_id(0).to(tl.int64) * {BLOCK} + tl.arange(0, {BLOCK})",
        "rows = rows.to(tl.int64)",
        "inside = i < rows",
        *constants,
        *steps,
        *stores,
    ]
    lines = ["def formula(scores, labels, constants, results, rows):", *(f"    {x}" for x in body)]
    return _define("\n".join(lines) + "\n")


@lru_cache(16)
def _define(source: str) -> triton.JITFunction:
    """The source holds nothing of the user's: only names from `SPELLING`, and numbers."""
    # Triton reads a kernel's source, which `inspect` finds by this name.
    name = f"<checkrail formula {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names: dict[str, object] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return triton.jit(names["formula"], do_not_specialize=["rows"])
