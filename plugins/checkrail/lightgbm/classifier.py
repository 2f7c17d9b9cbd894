"""`LGBMClassifier` with objectives and schedules by name."""

from __future__ import annotations

from lightgbm import LGBMClassifier

from checkrail.lightgbm.estimators.fit import EstimatorFit


class Classifier(LGBMClassifier, EstimatorFit):
    """`LGBMClassifier` that takes checkrail's objectives and schedules, as `train` does.

    It has the arguments of `LGBMClassifier`, and takes the other parameters of `train` as keywords:

    - `objective` is a built-in objective, a plugin's name such as "focal", `module:name`, a
      function or a `ChunkedObjective`.
    - `objective_params` holds the options of an objective that is given by name.
    - `learning_rate` is a rate, or a schedule such as `{"knots": [0, 99], "values": [0.3, 0.05]}`.
    - `calibrate`, `max_categories` and `preflight_ignore` are as in `train`.

    Examples:
        >>> import numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> model = Classifier(objective="focal", objective_params={"gamma": 1}, verbosity=-1)
        >>> model.fit(X, y).predict(X[-1:]).tolist()
        [2]
    """
