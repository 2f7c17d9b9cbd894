"""`LGBMRegressor` with objectives and schedules by name."""

from __future__ import annotations

from lightgbm import LGBMRegressor

from checkrail.lightgbm.estimators.fit import EstimatorFit


class Regressor(LGBMRegressor, EstimatorFit):
    """`LGBMRegressor` that takes checkrail's objectives and schedules, as `train` does.

    It has the arguments of `LGBMRegressor`, and takes the other parameters of `train` as keywords.
    `objective` is a built-in objective, a plugin's name, `module:name`, a function or a
    `ChunkedObjective`.

    Examples:
        >>> import numpy as np
        >>> from checkrail.lightgbm import ChunkedObjective
        >>> squared_error = ChunkedObjective(lambda scores, y: (scores - y, np.ones_like(y)))
        >>> X, y = np.arange(300.0)[:, None], 1000 + np.arange(300) // 100
        >>> model = Regressor(objective=squared_error, verbosity=-1)
        >>> model.fit(X, y).predict(X[-1:]).round().tolist()
        [1002.0]
    """
