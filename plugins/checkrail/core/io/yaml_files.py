"""Read YAML safely, and without PyYAML's silent surprises."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from checkrail.core import codes
from checkrail.core.findings import quoted
from checkrail.core.io.files import read_text

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000

_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, as_text: Collection[str]) -> None:
        super().__init__(text)
        self._as_text = as_text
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
        # PyYAML keeps the last of two equal keys: https://github.com/yaml/pyyaml/issues/165
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        # Merging changes a node, and an alias may lead here again.
        node = yaml.MappingNode(node.tag, list(node.value), node.start_mark)
        self.flatten_mapping(node)
        node.value = [self._pair(key, value) for key, value in node.value]
        return super().construct_mapping(node, deep)

    def _pair(self, key: yaml.Node, value: yaml.Node) -> tuple[yaml.Node, yaml.Node]:
        if not isinstance(key, yaml.ScalarNode):
            return key, value
        if key.value in self._as_text and value.tag != _NULL:
            value = _as_typed(value)
        # A key is a name. YAML would read `no` as False, `010` as 8 and `1.10` as 1.1.
        if not _PLAIN_INTEGER.fullmatch(key.value):
            key = _as_typed(key)
        return key, value


def _as_typed(node: yaml.Node) -> yaml.Node:
    """A copy in which each value is the text that was typed. An empty one stays None."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_as_typed, node.value)), node.start_mark)
    if isinstance(node, yaml.MappingNode):
        pairs = [(key, _as_typed(value)) for key, value in node.value]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if not node.value:
        return node
    return yaml.ScalarNode(_TEXT, node.value, node.start_mark)


# PyYAML reads 1e-3 as a string: https://github.com/yaml/pyyaml/issues/173
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def parse_yaml(text: str, place: object, as_text: Collection[str] = ()) -> Any:
    """Parse YAML. Values under a key in `as_text`, at any depth, stay the text that was typed."""
    try:
        return _Loader(text, as_text).get_single_data()
    except yaml.MarkedYAMLError as cause:
        if cause.problem_mark is not None:
            place = f"{place}, line {cause.problem_mark.line + 1}"
        reason = cause.problem
    except RecursionError:
        reason = "nested too deeply"
    except (yaml.YAMLError, ValueError) as cause:
        reason = str(cause)
    remedy = "Correct the YAML."
    if "\xa0" in text:
        remedy = "Make its no-break spaces plain ones."
    raise codes.BAD_YAML.refusal(
        place=place, problem=f"It is not valid YAML ({reason}).", remedy=remedy, value=reason
    )


def read_yaml_mapping(path: Path, as_text: Collection[str] = ()) -> dict[str, Any]:
    content = parse_yaml(read_text(path, MAX_BYTES), path, as_text)
    if not isinstance(content, dict):
        found = "nothing" if content is None else quoted(content)
        raise codes.BAD_YAML.refusal(
            place=path,
            problem=f"It holds no keys and values, but {found}.",
            remedy="Write one `key: value` on each line.",
            value=content,
        )
    return {str(key): value for key, value in content.items()}
