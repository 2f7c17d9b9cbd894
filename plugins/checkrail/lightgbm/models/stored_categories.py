"""Keep a table's values out of a model that does not use them. They may be people's addresses."""

from __future__ import annotations

import json
import re
from collections import defaultdict

import numpy as np

from checkrail.lightgbm.inputs.cells import spelling_key
from checkrail.lightgbm.models.model_text import CATEGORY_LISTS, categories_in
from checkrail.lightgbm.models.record import record_in


def placeholder(code: int) -> str:
    """Stands in for an unused category. A code is a position, and pandas refuses repeats."""
    return f"(unused {code})"


def without_unused_categories(text: str) -> str:
    """A category that no tree tests for goes the way of a missing value, so it needs no code."""
    features = record_in(text).get("coded_features")
    if not features:
        return text
    model, _, stored = text.rpartition(CATEGORY_LISTS)
    tested, by_order = _tested_codes(model)
    lists = []
    for feature, known in zip(features, json.loads(stored), strict=True):
        if feature in by_order:
            lists.append(known)
        else:
            lists.append(_only(known, tested[feature]))
    return f"{model}{CATEGORY_LISTS}{json.dumps(lists)}\n"


def _only(known: list[object], tested: set[int]) -> list[object]:
    # Another spelling of a tested value stays, or it would be taken for that value.
    wanted = {spelling_key(known[code]) for code in tested if code < len(known)}
    kept = {code for code, value in enumerate(known) if spelling_key(value) in wanted}
    return [known[n] if n in kept else placeholder(n) for n in range(max(kept, default=-1) + 1)]


def _tested_codes(model: str) -> tuple[dict[int, set[int]], set[int]]:
    """The codes that each feature's splits name, and the features that are split as numbers."""
    tested: dict[int, set[int]] = defaultdict(set)
    by_order = set()
    for tree in model.split("\nTree=")[1:]:
        lines = defaultdict(str, re.findall(r"^(\w+)=(.*)$", tree, re.MULTILINE))
        bounds = [int(bound) for bound in lines["cat_boundaries"].split()]
        words = np.array(lines["cat_threshold"].split(), "<u4")
        splits = (lines[key].split() for key in ("split_feature", "decision_type", "threshold"))
        for feature, kind, threshold in zip(*splits, strict=True):
            # A categorical split has the lowest bit set, and its threshold numbers a bitset.
            if int(kind) & 1:
                bitset = words[bounds[int(threshold)] : bounds[int(threshold) + 1]]
                tested[int(feature)].update(categories_in(bitset).tolist())
            else:
                by_order.add(int(feature))
    return tested, by_order
