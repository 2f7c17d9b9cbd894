"""Turn a model of recoded columns into the same model of the user's own."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from lightgbm import Booster

from checkrail.lightgbm.inputs.parameters import as_list, main_names
from checkrail.lightgbm.models.model_text import CATEGORY_LISTS, categories_in, edit
from checkrail.lightgbm.models.recodings import Categories, Ranks

# In a split's decision_type.
_CATEGORICAL, _DEFAULT_LEFT, _NAN_IS_MISSING = 1, 2, 8


@dataclass(frozen=True)
class FoldBack:
    width: int
    recodings: Mapping[int, Categories | Ranks]
    own_params: Mapping[str, Any]
    """The user's values of the parameters that name features, or None for those not given."""

    pandas_categorical: list[list[Any]] | None
    earlier: Booster | None
    """LightGBM cannot continue a model of other columns. The new trees start from its scores."""

    @cached_property
    def sources(self) -> list[tuple[int, int]]:
        """For each recoded column, the user's column and the part. Further parts come last."""
        further = [
            (column, part)
            for column, recoding in self.recodings.items()
            if isinstance(recoding, Categories)
            for part in range(1, len(recoding.parts))
        ]
        return [(column, 0) for column in range(self.width)] + further

    def text(self, text: str, importance: str) -> str:
        head, trees, tail = _parts(text)
        trees = [self._tree(tree) for tree in trees]
        if self.earlier is not None:
            trees = _parts(self.earlier.model_to_string(-1))[1] + trees
        body = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
        whole = Booster(model_str=f"{self._head(head)}{body}end of trees\n{self._tail(tail)}")
        # LightGBM works out the trees' sizes and the importances again.
        return whole.model_to_string(-1, importance_type=importance)

    def params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        others = {k: v for k, v in params.items() if main_names().get(k) not in self.own_params}
        return others | {k: v for k, v in self.own_params.items() if v is not None}

    def _head(self, head: str) -> str:
        def shortened(line: re.Match[str]) -> str:
            entries = line[2].split(" ")[: self.width]
            if line[1] == "feature_infos":
                for column, recoding in self.recodings.items():
                    entries[column] = recoding.info
            return f"{line[1]}={' '.join(entries)}"

        by_feature = r"^(feature_names|feature_infos|monotone_constraints)=(.*)$"
        head = re.sub(by_feature, shortened, head, flags=re.MULTILINE)
        head = edit(head, r"^max_feature_idx=.*$", f"max_feature_idx={self.width - 1}")
        return re.sub(r"(?m)^tree_sizes=.*\n", "", head)

    def _tail(self, tail: str) -> str:
        for name, value in self.own_params.items():
            line = f"[{name}: {','.join(as_list(value)).replace(' ', '')}]"
            tail = edit(tail, rf"^\[{name}: .*\]$", line)
        lists = json.dumps(self.pandas_categorical, default=lambda value: value.item())
        return f"{tail.rpartition(CATEGORY_LISTS)[0]}{CATEGORY_LISTS}{lists}\n"

    def _tree(self, tree: str) -> str:
        lines = {key: value.split() for key, value in re.findall(r"(?m)^(\w+)=(.*)$", tree)}
        bounds = list(map(int, lines.get("cat_boundaries", ())))
        words = np.array(lines.get("cat_threshold", ()), "<u4")
        bitsets = [words[start:stop] for start, stop in pairwise(bounds)]
        features, thresholds = lines["split_feature"], lines["threshold"]
        for node, kind in enumerate(map(int, lines["decision_type"])):
            column, part = self.sources[int(features[node])]
            features[node], recoding = str(column), self.recodings.get(column)
            if isinstance(recoding, Categories) and kind & _CATEGORICAL:
                # A categorical split's threshold numbers a bitset of the categories that go left.
                number = int(thresholds[node])
                bitsets[number] = _bitset(recoding.decode(part, categories_in(bitsets[number])))
            elif isinstance(recoding, Ranks):
                thresholds[node] = repr(recoding.decode(float(thresholds[node])))
                if not kind & _NAN_IS_MISSING:
                    # LightGBM's sample held no NaN. It then takes one for 0, the lowest rank.
                    lines["decision_type"][node] = str(_NAN_IS_MISSING | _DEFAULT_LEFT)
        changed: dict[str, Any] = {
            key: lines[key] for key in ("split_feature", "threshold", "decision_type")
        }
        if bitsets:
            changed["cat_boundaries"] = np.cumsum([0, *map(len, bitsets)]).tolist()
            changed["cat_threshold"] = np.concatenate(bitsets).tolist()
        for key, values in changed.items():
            tree = edit(tree, rf"^{key}=.*$", f"{key}={' '.join(map(str, values))}")
        return tree


def _parts(text: str) -> tuple[str, list[str], str]:
    front, _, tail = text.partition("end of trees\n")
    head, *trees = re.split(r"(?m)^Tree=\d+\n", front)
    return head, trees, tail


def _bitset(members: Any) -> Any:
    words = np.zeros(members.max(initial=0) // 32 + 1, "<u4")
    np.bitwise_or.at(words, members // 32, (1 << members % 32).astype("<u4"))
    return words
