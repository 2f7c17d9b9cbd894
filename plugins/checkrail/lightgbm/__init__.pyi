# The public names. __init__.py reads this list, and imports each on first use.
from .checks.preflight import preflight as preflight
from .chunked import ChunkedObjective as ChunkedObjective
from .classifier import Classifier as Classifier
from .dask_classifier import DaskClassifier as DaskClassifier
from .objectives import objective as objective
from .regressor import Regressor as Regressor
from .training import cv as cv
from .training import train as train
