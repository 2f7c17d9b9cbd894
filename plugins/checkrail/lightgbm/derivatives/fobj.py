"""Run an objective that was written for LightGBM, `fobj(preds, dataset)`, on some of the rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from checkrail.core.findings import quoted
from checkrail.lightgbm import codes

if TYPE_CHECKING:
    from lightgbm import Dataset

_LABEL_NAMES = ("y_true", "ytrue", "y", "label", "labels", "target", "targets")
_LABEL_WORDS = {*_LABEL_NAMES, *"t true truth actual actuals obs observed gt real".split()}
_FIELDS = ("label", "weight", "group")


@dataclass
class Rows:
    """Stands in for a Dataset that holds only these rows."""

    label: np.ndarray
    weight: np.ndarray | None = None
    group: np.ndarray | None = None
    parent: Dataset | None = None
    """The Dataset, if these are all its rows."""

    def get_label(self) -> np.ndarray:
        return self.label

    def get_weight(self) -> np.ndarray | None:
        return self.weight

    def get_group(self) -> np.ndarray | None:
        return self.group

    def get_field(self, name: str) -> np.ndarray | None:
        if name == "group" and self.group is not None:
            return np.concatenate([[0], np.cumsum(self.group)])
        return getattr(self, name)

    def num_data(self) -> int:
        return len(self.label)

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("parent") is not None:
            return getattr(self.parent, name)
        raise AttributeError(f"a chunk of a Dataset has only {', '.join(_FIELDS)}, and no {name}")


class Fobj:
    """Marks a function as LightGBM's kind, which gets a Dataset. Users pickle this."""

    weighs: bool | None = None
    """Whether it applies the weights itself. None until that is tested."""

    def __init__(
        self,
        fobj: Callable[[np.ndarray, Dataset], tuple[ArrayLike, ArrayLike]],
        weighs: bool | None = None,
    ) -> None:
        self.fobj, self.weighs = fobj, weighs

    def __call__(self, scores: np.ndarray, dataset: Dataset | Rows) -> tuple[ArrayLike, ArrayLike]:
        return self.fobj(scores, dataset)


class LabelsFirst:
    """Calls scikit-learn's kind, `f(y_true, y_pred[, weight[, group]])`. Users pickle this."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = function_name(function)
        # How many arguments to pass. One with a default and another name is the loss's own.
        self._count = 2
        for count, parameter in enumerate(_parameters(function)[:4], 1):
            name = parameter.name.removeprefix("sample_")
            if parameter.default is parameter.empty or name.startswith(("weight", "group")):
                self._count = max(count, 2)

    def __call__(self, scores: np.ndarray, dataset: Dataset | Rows) -> tuple[ArrayLike, ArrayLike]:
        given = dataset.get_label(), scores, dataset.get_weight(), dataset.get_group()
        return self.function(*given[: self._count])


def function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def takes_labels_first(function: Callable[..., object]) -> bool:
    """Judged by its parameters' names. A run's test of the gradient's direction confirms it."""
    names = [parameter.name.lower() for parameter in _parameters(function)]
    if len(names) < 2 or names[0] not in _LABEL_NAMES:
        return False
    return any(word in names[1] for word in ("pred", "score", "hat", "logit", "output"))


def loss_takes_labels_first(loss: Callable[..., object]) -> bool:
    """A loss's derivatives are right in either order, so only its parameters' names can tell."""
    if takes_labels_first(loss):
        return True
    names = [parameter.name for parameter in _parameters(loss)[:2]]
    is_label = [set(name.lower().split("_")) <= _LABEL_WORDS for name in names]
    if is_label == [True, False]:
        raise codes.OBJECTIVE_CLIMBS.refusal(
            place="the loss",
            problem=f"Its arguments {quoted(names)} look as if the label came first.",
            remedy="Name them (y_true, y_pred) if it does, and otherwise (score, label).",
            value=names,
        )
    return False


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each for each in parameters if each.kind < each.VAR_POSITIONAL]


def check_flattening(gradient: ArrayLike, labels: np.ndarray, outputs: int) -> None:
    """LightGBM reads a flat result class by class, and NumPy flattens row by row.

    A classifier's gradient is lowest at the true class, which tells the two orders apart.
    """
    if outputs == 1 or np.shape(gradient) != (len(labels) * outputs,) or len(labels) < 8:
        return
    sample = slice(None, None, max(1, len(labels) // 1000))

    def agreement(order: Literal["C", "F"]) -> float:
        values = np.reshape(np.asarray(gradient), (-1, outputs), order=order)[sample]
        # A row of weight zero says nothing.
        telling = values.any(1)
        return float((values.argmin(1) == labels[sample])[telling].sum() / max(telling.sum(), 1))

    if agreement("C") > 0.99 and agreement("F") < 0.9:
        raise codes.OBJECTIVE_ORDER.refusal(
            place="the objective's result",
            problem="It is flattened row by row, but LightGBM reads it class by class, "
            "and would learn nothing.",
            remedy="Return both results shaped [rows, classes], or flatten them with order='F'.",
        )
