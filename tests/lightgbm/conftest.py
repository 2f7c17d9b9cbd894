import lightgbm as lgb
import numpy as np
import pytest
from sklearn.datasets import make_classification


class Problem:
    """Unbalanced classes with sample weights; the last 300 rows are held out."""

    def __init__(self, classes):
        shares = 0.5 ** np.arange(classes)
        self.X, self.y = make_classification(
            1200,
            8,
            n_informative=5,
            n_classes=classes,
            weights=list(shares / shares.sum()),
            flip_y=0.1,
            random_state=0,
        )
        self.weights = np.random.default_rng(0).uniform(0.5, 2, 1200)
        self.built_in = "multiclass" if classes > 2 else "binary"
        self.params = {
            "num_class": classes if classes > 2 else 1,
            "num_leaves": 8,
            "verbosity": -1,
            "num_threads": 1,
        }

    def dataset(self, rows=slice(900), **options):
        return lgb.Dataset(self.X[rows], self.y[rows], weight=self.weights[rows], **options)

    def held_out(self):
        return self.dataset(slice(900, None))


@pytest.fixture(params=[2, 4], ids=["binary", "multiclass"])
def problem(request):
    return Problem(request.param)
