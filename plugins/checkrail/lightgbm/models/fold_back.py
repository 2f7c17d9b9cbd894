"""Turn a model of recoded columns into the same model of the user's own."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from lightgbm import Booster

from checkrail.lightgbm.inputs.frames import CategoryLists
from checkrail.lightgbm.inputs.parameters import as_list, by_main_name, without_keys
from checkrail.lightgbm.models.model_text import CATEGORY_LISTS, categories_in, edit
from checkrail.lightgbm.models.recodings import Categories, Ranks

# The parameters that have a value for each feature.
BY_FEATURE = (
    "max_bin_by_feature",
    "monotone_constraints",
    "feature_contri",
    "cegb_penalty_feature_lazy",
    "cegb_penalty_feature_coupled",
)
# Bits of a split's decision_type.
_CATEGORICAL, _DEFAULT_LEFT, _NAN_IS_MISSING = 1, 2, 8


@dataclass(frozen=True)
class FoldBack:
    width: int
    """The number of the user's columns."""

    recodings: Mapping[int, Categories | Ranks]
    own_params: dict[str, Any]
    """The user's values of the parameters that name features, or None for those not given."""

    pandas_categorical: CategoryLists | None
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
        """The text of the same model for the user's columns, after any earlier model's trees."""
        head, trees, tail = _parts(text)
        trees = [self._tree(tree) for tree in trees]
        if self.earlier is not None:
            _, earlier_trees, _ = _parts(self.earlier.model_to_string(-1))
            trees = earlier_trees + trees
        body = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
        whole = Booster(model_str=f"{self._head(head)}{body}end of trees\n{self._tail(tail)}")
        # LightGBM works out the trees' sizes and the importances again.
        return whole.model_to_string(-1, importance_type=importance)

    def users_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A booster's parameters, as they would be on the user's columns."""
        given = {key: value for key, value in self.own_params.items() if value is not None}
        return without_keys(params, self.own_params) | given

    def recoded_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters that name features, for the recoded columns."""
        recoded = {}
        for key in BY_FEATURE:
            if params.get(key) is not None:
                recoded[key] = self._for_each_column(key, params[key])
        groups = params.get("interaction_constraints")
        if groups:
            if isinstance(groups, str):
                groups = json.loads(f"[{groups}]")
            recoded["interaction_constraints"] = [self.columns_from(group) for group in groups]
        return recoded

    def reset(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Note what a callback changes during training, and return it for the recoded columns."""
        params = by_main_name(params)
        self.own_params.update({key: params[key] for key in params if key in self.own_params})
        return params | self.recoded_params(params)

    def columns_from(self, originals: Collection[int]) -> list[int]:
        """The recoded columns that stand for these of the user's."""
        return [place for place, (column, _) in enumerate(self.sources) if column in originals]

    def _for_each_column(self, key: str, given: Any) -> object:
        """Each part of a column takes that column's value."""
        values = as_list(np.asarray(given).tolist())
        if len(values) != self.width:
            # LightGBM refuses a list of another length itself.
            return given
        if key == "max_bin_by_feature":
            for column, recoding in self.recodings.items():
                if isinstance(recoding, Categories):
                    # Otherwise LightGBM would leave out the rarest 1% of each part.
                    values[column] = "255"
        return ",".join(values[column] for column, _ in self.sources)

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
            features[node] = str(column)
            recoding = self.recodings.get(column)
            if isinstance(recoding, Categories) and kind & _CATEGORICAL:
                # A categorical split's threshold numbers a bitset of the categories that go left.
                number = int(thresholds[node])
                bitsets[number] = _bitset(recoding.decode(part, categories_in(bitsets[number])))
            elif isinstance(recoding, Ranks):
                thresholds[node] = repr(recoding.decode(float(thresholds[node])))
                if not kind & _NAN_IS_MISSING:
                    # LightGBM's sample held no NaN, so training sent NaN the way of 0, the
                    # lowest rank: to the left.
                    lines["decision_type"][node] = str(_NAN_IS_MISSING | _DEFAULT_LEFT)
        changed: dict[str, list[Any]] = {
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


def _bitset(members: np.ndarray) -> np.ndarray:
    words = np.zeros(members.max(initial=0) // 32 + 1, "<u4")
    np.bitwise_or.at(words, members // 32, (1 << members % 32).astype("<u4"))
    return words
