"""Read YAML safely, and without PyYAML's silent surprises."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import read_text

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        # A few lines of aliases can stand for more values than memory holds.
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias:
            self._sizes[node] = self._values - before + 1
        # An alias with no size yet lies inside its own anchor.
        self._values = before + self._sizes.get(node, MAX_VALUES + 1)
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"with its aliases written out, over {MAX_VALUES:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML keeps the last of two equal keys without a word.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML reads 1e-3 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def parse_yaml(text: str, place: object) -> Any:
    remedy = "Make its no-break spaces plain ones." if "\xa0" in text else "Correct the YAML."
    try:
        return yaml.load(text, _Loader)  # noqa: S506 (a SafeLoader)
    except yaml.MarkedYAMLError as cause:
        if cause.problem_mark is not None:
            place = f"{place}, line {cause.problem_mark.line + 1}"
        reason = cause.problem
    except RecursionError:
        reason = "nested too deeply"
    except (yaml.YAMLError, ValueError) as cause:
        reason = str(cause)
    raise BadValueError(error("bad-yaml", place, reason, "is not valid YAML", remedy))


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, MAX_BYTES), path)
    if not isinstance(content, dict):
        remedy = "Write one `key: value` on each line."
        found = NO_VALUE if content is None else content
        raise BadValueError(error("bad-yaml", path, found, "holds no keys and values", remedy))
    return {str(key): value for key, value in content.items()}
