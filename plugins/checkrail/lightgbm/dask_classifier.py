"""`Classifier` on a Dask cluster, through `lightgbm.dask`."""

from __future__ import annotations

from typing import Any

import dask.array
from lightgbm.dask import DaskLGBMClassifier

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm.classifier import Classifier
from checkrail.lightgbm.estimators.fit import SHARED_TOTALS

# Each worker would act on these alone, and what to do instead.
_NOT_SHARED = {
    "class_weight": "Use objective_params' alpha.",
    "max_categories": "Merge rare categories first.",
    "calibrate": "Use Classifier.",
    "snapshot_freq": "Use Classifier.",
}


class DaskClassifier(DaskLGBMClassifier):
    """`Classifier` on a Dask cluster. Every worker needs rows of every class.

    Args:
        client: The Dask client. By default, the current one.
        **kwargs: The arguments of `Classifier`, but for `class_weight` and `max_categories`, which
            would differ between workers.

    Example:
        >>> model = DaskClassifier(objective="focal", objective_params={"alpha": "balanced"})
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **arguments: Any) -> Any:
        with Options("DaskClassifier") as options:
            for key, remedy in _NOT_SHARED.items():
                if (value := self.get_params().get(key)) not in (None, False, -1):
                    options.refuse(
                        key,
                        value,
                        problem=f"Each worker would apply {quoted(value)} to its own rows alone.",
                        remedy=remedy,
                    )
        # Each worker sees only its own rows, but all must start from the same score.
        labels, weights = _as_array(y), _as_array(sample_weight)
        classes = dask.array.unique(labels).compute(scheduler=self.client)
        sums = [((labels == c) * (1 if weights is None else weights)).sum() for c in classes]
        self.set_params(
            **{SHARED_TOTALS: dask.array.stack(sums).compute(scheduler=self.client).tolist()}
        )
        try:
            self._lgb_dask_fit(
                model_factory=Classifier, X=X, y=y, sample_weight=sample_weight, **arguments
            )
        finally:
            self._other_params.pop(SHARED_TOTALS, None)
        return self

    def to_local(self) -> Any:
        return self._lgb_dask_to_local(Classifier)


def _as_array(collection: Any) -> Any:
    is_series = hasattr(collection, "to_dask_array")
    return collection.to_dask_array(lengths=True) if is_series else collection
