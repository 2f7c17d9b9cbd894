"""Call a user's loss with stand-ins for one row's scores and label, and keep what it computes."""

from __future__ import annotations

import operator
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.formulas import graph
from checkrail.lightgbm.formulas.functions import FUNCTIONS, maximum, minimum
from checkrail.lightgbm.formulas.graph import LABEL, Node, combined, const

_ONE_ROW = "Write the loss of one row. checkrail takes the mean, and applies the weights."
_MOST_CLASSES = 100
_GIVE_BOOLEANS = ("less", "greater", "equal", "not_equal", "logical")
_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}
_JOINS = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


class _UntraceableError(Exception):
    """Its arguments are the problem and the remedy."""


class _NeedsClassError(Exception):
    """Python wants a real value for an expression of the label, as in `score[label]`."""


@dataclass(frozen=True)
class Trace:
    losses: tuple[Node, ...]
    """One for any label, or one for each class."""

    class_line: str | None = None
    """Where the function needs the label to be a class."""


def trace(loss: Callable[[Traced, Traced], object], outputs: int, labels: np.ndarray) -> Trace:
    """`labels` tell how many classes there are, if the function needs them."""
    scores = [graph.score(output) for output in range(outputs)]

    def traced_for(label: Node) -> Node:
        # New stand-ins each time, as the function may write into them.
        score = Traced(scores) if outputs > 1 else Traced(scores[0])
        return _result(loss(score, Traced(label)))

    try:
        try:
            return Trace((traced_for(LABEL),))
        except _NeedsClassError as cause:
            line = _line_of(cause)
        # The loss needs its label's value, so trace it once for each class. Labels that are no
        # classes are refused later, by `TracedFormula.check_labels`.
        largest = float(labels.max())
        classes = 2
        if 0 <= largest < max(outputs, _MOST_CLASSES):
            classes = int(largest) + 1
        return Trace(tuple(traced_for(const(label)) for label in range(classes)), line)
    except _UntraceableError as cause:
        raise _refusal(cause, *cause.args) from None
    except Exception as cause:
        # NumPy wraps an error that it meets while it converts a value.
        if isinstance(cause.__cause__, _UntraceableError):
            raise _refusal(cause, *cause.__cause__.args) from None
        shape = f"{outputs:,} scores" if outputs > 1 else "one score (num_class is 1)"
        problem = f"For {shape} and a label, it raises {type(cause).__name__}: {cause}."
        raise _refusal(cause, problem, "Write it in NumPy, for one row.") from cause


def _refusal(cause: Exception, problem: str, remedy: str) -> CheckrailError:
    return codes.NOT_A_FORMULA.refusal(place=_line_of(cause), problem=problem, remedy=remedy)


def _line_of(cause: Exception) -> str:
    """The innermost line that is not a library's."""
    frames = traceback.extract_tb(cause.__traceback__)
    libraries = {"checkrail", "numpy", "scipy", "torch"}
    for frame in reversed(frames):
        parts = Path(frame.filename).parts
        is_library = "site-packages" in parts and not libraries.isdisjoint(parts)
        if frame.filename != __file__ and not is_library:
            return f"{parts[-1]}, line {frame.lineno}, {quoted(frame.line or frame.name)}"
    return "the formula"


def _result(value: object) -> Node:
    if value is None:
        raise _UntraceableError("It returns nothing.", "Return the loss.")
    if isinstance(value, tuple):
        raise _UntraceableError("It returns a tuple.", "Return the loss, and not its derivatives.")
    nodes = _nodes(value)
    if nodes.size != 1:
        problem = f"It returns {nodes.size:,} values for a row."
        raise _UntraceableError(problem, "Add them up with np.sum.")
    return nodes.item()


def _nodes(value: object) -> np.ndarray:
    if isinstance(value, Traced):
        return value.nodes
    if isinstance(value, (list, tuple)):
        return np.stack([_nodes(entry) for entry in value])
    return np.asarray(np.frompyfunc(const, 1, 1)(np.asarray(value, np.float64)), object)


def _elementwise(name: str, *values: object) -> Traced:
    function = FUNCTIONS[name]
    nodes = np.frompyfunc(function, len(values), 1)(*map(_nodes, values))
    return Traced(nodes, is_boolean=name.startswith(_GIVE_BOOLEANS))


def _reduce(name: str, values: object, axis: int | None = None, keepdims: Any = False) -> Traced:
    nodes = _nodes(values)
    if nodes.ndim == 0:
        remedy = f"{_ONE_ROW} For several outputs, set num_class."
        raise _UntraceableError(f"It takes a {name} over rows.", remedy)
    if axis is not None and not -nodes.ndim <= axis < nodes.ndim:
        raise _UntraceableError(f"It takes a {name} over rows.", _ONE_ROW)
    if name == "mean":
        count = nodes.size if axis is None else nodes.shape[axis]
        return _reduce("sum", values, axis, keepdims) / count
    lines = nodes.reshape(1, -1) if axis is None else np.moveaxis(nodes, axis, -1)
    joined = [combined(_JOINS[name], list(line)) for line in lines.reshape(-1, lines.shape[-1])]
    shape = np.zeros(nodes.shape).sum(axis, keepdims=keepdims).shape
    return Traced(np.array(joined).reshape(shape))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Traced:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise _UntraceableError(f"np.clip is given {quoted(list(bounds))}.", "Leave that out.")
    if low is not None:
        a = _elementwise("maximum", a, low)
    if high is not None:
        a = _elementwise("minimum", a, high)
    return a


def _dot(first: object, second: object) -> Traced:
    return Traced(np.dot(_nodes(first), _nodes(second)))


def _arranged(function: Callable[..., Any], values: object, *rest: Any, **options: Any) -> Traced:
    """For NumPy's functions that only move values about."""
    nodes: object
    if isinstance(values, (list, tuple)):
        nodes = [_nodes(entry) for entry in values]
    else:
        nodes = _nodes(values)
    rest = tuple(int(each) if isinstance(each, Traced) else each for each in rest)
    return Traced(function(nodes, *rest, **options))


_ARRAY_FUNCTIONS: dict[str, Callable[..., Traced]] = {
    **{name: partial(_reduce, name) for name in (*_JOINS, "mean")},
    **{
        name: partial(_arranged, getattr(np, name))
        for name in "stack hstack concatenate delete take flip cumsum".split()
    },
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "where": partial(_elementwise, "where"),
    "clip": _clip,
    "dot": _dot,
    "zeros_like": lambda like: Traced(_nodes(np.zeros(like.shape))),
    "ones_like": lambda like: Traced(_nodes(np.ones(like.shape))),
    "copy": lambda values: Traced(values.nodes.copy()),
}


class Traced(NDArrayOperatorsMixin):
    """Acts as a NumPy number or array, and holds an expression for each of its values."""

    def __init__(self, nodes: object, is_boolean: bool = False) -> None:
        self.nodes, self.is_boolean = np.asarray(nodes, object), is_boolean
        self.shape, self.ndim, self.size = self.nodes.shape, self.nodes.ndim, self.nodes.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        name = _LOGICAL.get(ufunc.__name__, ufunc.__name__)
        target = options.get("out", (None,))[0]
        if isinstance(target, Traced):
            del options["out"]
            result = self.__array_ufunc__(ufunc, method, *inputs, **options)
            # As in NumPy, `x += y` writes into an array, but makes a new number.
            if target.ndim == 0:
                return result
            target[...] = result
            return target
        if name == "add" and all(getattr(value, "is_boolean", False) for value in inputs):
            # As in NumPy, the sum of two booleans is a boolean.
            name = "logical_or"
        if name == "matmul" and not options:
            return _dot(*inputs)
        if name == "logaddexp" and method == "reduce":
            return _elementwise("log", _reduce("sum", _elementwise("exp", *inputs), **options))
        if method != "__call__":
            raise _unknown(f"{name}.{method}", options)
        if name not in FUNCTIONS or options:
            raise _unknown(name, options)
        if name == "gammaln" and any(node.has_score for node in self.nodes.flat):
            problem = "The slope of gammaln is not known."
            raise _UntraceableError(problem, "Write this loss in torch, for from_loss.")
        return _elementwise(name, *inputs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        options: dict[str, object],
    ) -> Traced:
        if function.__name__ not in _ARRAY_FUNCTIONS:
            raise _unknown(function.__name__, {})
        return _ARRAY_FUNCTIONS[function.__name__](*args, **options)

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name in ("sum", "prod", "max", "min", "mean", "clip", "dot", "cumsum", "copy"):
            return partial(_ARRAY_FUNCTIONS[name], self)
        raise AttributeError(f"a formula's values have no {name}")

    def astype(self, dtype: type | str | np.dtype) -> Traced:
        if np.issubdtype(dtype, np.integer):
            return _elementwise(
                "where", self < 0, _elementwise("ceil", self), _elementwise("floor", self)
            )
        if np.issubdtype(dtype, np.bool_):
            return _elementwise("not_equal", self, 0)
        return self.copy()

    def __len__(self) -> int:
        if self.ndim == 0:
            raise _UntraceableError("It counts the rows.", _ONE_ROW)
        return len(self.nodes)

    def __iter__(self) -> Iterator[Traced]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        if self.ndim == 0:
            problem = "It indexes a single number."
            raise _UntraceableError(problem, "For several outputs, set num_class.")
        return Traced(self.nodes[self._numpy_index(index)], self.is_boolean)

    def __setitem__(self, index: Any, value: object) -> None:
        nodes = _nodes(value)
        self.nodes[self._numpy_index(index)] = nodes if nodes.ndim else nodes.item()

    def _numpy_index(self, index: Any) -> Any:
        if isinstance(index, Traced) and index.ndim:
            values = np.array(
                [each._known("It picks by value.", "Use np.where.") for each in index]
            )
            return values.astype(bool if index.is_boolean else int)
        if isinstance(index, tuple) and sum(each is not None for each in index) > self.ndim:
            raise _UntraceableError("It indexes rows.", "Write score[k], for one row.")
        if isinstance(index, Traced):
            return operator.index(index)
        return index

    def _known(self, problem: str, remedy: str) -> float:
        """The value as a Python number. That is refused if it depends on the score."""
        if any(node.has_score for node in self.nodes.flat):
            raise _UntraceableError(problem, remedy)
        node = self.nodes.item()
        if node.op != "const":
            raise _NeedsClassError
        return node.value

    def __bool__(self) -> bool:
        remedy = "Write np.where(condition, a, b), np.maximum or np.minimum, and & for `and`."
        return bool(self._known("Python has to decide by the score.", remedy))

    def __float__(self) -> float:
        remedy = "Call NumPy's function, such as np.exp for math.exp."
        return self._known("It turns the score into a Python number.", remedy)

    def __int__(self) -> int:
        return int(float(self))

    def __index__(self) -> int:
        return int(self._known("It indexes by the score.", "Use np.where."))

    def __hash__(self) -> int:
        return hash(float(self))

    def __array__(self, *arguments: Any, **options: object) -> np.ndarray:
        remedy = (
            "Join values with np.stack. Write softmax and logsumexp with np.exp and np.sum, "
            "which are made stable."
        )
        known = [Traced(node)._known("It makes an array.", remedy) for node in self.nodes.flat]
        return np.array(known, *arguments).reshape(self.shape)


def _unknown(name: str, options: dict[str, object]) -> _UntraceableError:
    called = f"{name} with {quoted(list(options))}" if options else name
    remedy = "Write it with the functions that docs/lightgbm.md lists, or in torch for from_loss."
    if name in ("std", "var", "average", "median"):
        remedy = _ONE_ROW
    return _UntraceableError(f"A formula cannot call {called}.", remedy)
