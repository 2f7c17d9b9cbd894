"""A bar chart of each split's boxes by class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from checkrail.core.console.plots import plot
from checkrail.core.findings import printable
from checkrail.core.io.outputs import Output
from checkrail.super_gradients.balance.counts import ClassCounts

_MOST_NAMED_BARS = 80
# More bars than this could not be told apart, and each takes time and memory.
_MOST_BARS = 2000
_LONGEST_NAME = 40


def draw_balance(output: Output, splits: Mapping[str, ClassCounts], names: Sequence[str]) -> None:
    totals = np.sum([counts.boxes_per_class for counts in splits.values()], axis=0)
    step = len(names) // _MOST_BARS + 1
    shown = np.argsort(-totals, kind="stable")[::step]
    rows = np.arange(0, len(names), step)
    # The splits' bars of one class share four fifths of its row.
    thickness = 0.8 * step / len(splits)
    inches_high = 2 + 0.22 * min(len(names), _MOST_NAMED_BARS)
    with plot(output, (8, inches_high)) as axes:
        for number, (split, counts) in enumerate(splits.items()):
            offset = (number + 0.5) * thickness - 0.4 * step
            axes.barh(rows + offset, counts.boxes_per_class[shown], thickness, label=split)
        if len(names) <= _MOST_NAMED_BARS:
            axes.set_yticks(rows, [printable(names[label])[:_LONGEST_NAME] for label in shown])
        axes.invert_yaxis()
        axes.set(xlabel="boxes", ylabel="class, commonest first")
        axes.legend()
