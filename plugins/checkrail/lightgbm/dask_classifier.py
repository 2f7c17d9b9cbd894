"""`Classifier` on a Dask cluster, through `lightgbm.dask`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightgbm.dask import DaskLGBMClassifier

from checkrail.core.discovery import require_package
from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm.classifier import Classifier
from checkrail.lightgbm.estimators.fit import SHARED_TOTALS

if TYPE_CHECKING:
    from dask.array import Array
    from dask.dataframe import DataFrame, Series

# lightgbm.dask imports without Dask, and fails only when an estimator is made.
for _package in ("dask.array", "dask.dataframe", "distributed"):
    require_package(_package, extra="dask")

# Options that each worker would apply to its own rows alone, with the remedy for each.
_NOT_SHARED = {
    "class_weight": "Use objective_params' alpha.",
    "max_categories": "Merge rare categories first.",
    "calibrate": "Use Classifier.",
    "snapshot_freq": "Use Classifier.",
}


class DaskClassifier(DaskLGBMClassifier):
    """`Classifier` on a Dask cluster. Every worker needs rows of every class.

    It needs the extra `dask`. It has the arguments of `Classifier`, and `client` for a Dask client
    other than the current one. `class_weight`, `max_categories`, `calibrate` and `snapshot_freq`
    are refused, because each worker would apply them to its own rows alone.

    Examples:
        >>> model = DaskClassifier(objective="focal", objective_params={"alpha": "balanced"})
    """

    def fit(
        self,
        X: Array | DataFrame,
        y: Array | Series,
        sample_weight: Array | Series | None = None,
        **arguments: Any,
    ) -> DaskClassifier:
        with Options("DaskClassifier") as options:
            for key, remedy in _NOT_SHARED.items():
                value = self.get_params().get(key)
                if value not in (None, False, -1):
                    options.refuse(
                        key,
                        value,
                        problem=f"Each worker would apply {quoted(value)} to its own rows alone.",
                        remedy=remedy,
                    )
        # Each worker sees only its own rows, but all must start from the same score.
        self.set_params(**{SHARED_TOTALS: self._class_totals(y, sample_weight)})
        try:
            self._lgb_dask_fit(
                model_factory=Classifier, X=X, y=y, sample_weight=sample_weight, **arguments
            )
        finally:
            self._other_params.pop(SHARED_TOTALS, None)
        return self

    def to_local(self) -> Classifier:
        return self._lgb_dask_to_local(Classifier)

    def _class_totals(self, y: Array | Series, sample_weight: Array | Series | None) -> list[float]:
        import dask.array

        labels = _as_array(y)
        weights = 1 if sample_weight is None else _as_array(sample_weight)
        classes = dask.array.unique(labels).compute(scheduler=self.client)
        totals = [((labels == label) * weights).sum() for label in classes]
        return dask.array.stack(totals).compute(scheduler=self.client).tolist()


def _as_array(collection: Array | Series) -> Array:
    if hasattr(collection, "to_dask_array"):
        return collection.to_dask_array(lengths=True)
    return collection
