"""What each environment holds. The four frameworks cannot share one."""

from __future__ import annotations

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    conda: tuple[str, ...]
    """Packages from conda-forge. Python is one of them, so any Python can run nox."""

    extras: str
    """The extras with which checkrail is installed."""

    pip: tuple[str, ...] = ()
    constraints: str = "tools.txt"
    without_dependencies: tuple[str, ...] = ()


TESTING = ("hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist")

# OpenCV's wheel needs these, and a server may lack them.
_OPENCV_LIBRARIES = ("libgl", "libglib") if sys.platform == "linux" else ()

# lvis imports OpenCV, whose later wheels need NumPy 2.
_LVIS = ("lvis==0.5.3", "opencv-python<4.12")

# The one that CUDA builds of torch 2.10 bring. It interprets and compiles kernels without a card.
_TRITON = "triton==3.6.0"

_FOR_MODELS = ("onnxmltools", "onnxruntime", "polars")

_CHECKERS = ("import-linter", "mypy", "ruff")
# NumPy brings its own types, and a minor release of them can fail unchanged code.
_TYPES = ("numpy==2.6.*", "types-PyYAML", "types-tabulate", "types-tqdm")
_PUBLISHING = ("build", "mkdocs", "mkdocs-material", "mkdocstrings[python]", "twine")

RECIPES = {
    # No framework, and the newest Python.
    "core": Recipe(
        ("python=3.13",),
        extras="plot",
        pip=("hydra-core", *_CHECKERS, *_TYPES, *_PUBLISHING),
    ),
    "super_gradients": Recipe(
        ("python=3.12", "pytorch-cpu=2.10", "torchvision * cpu*"),
        extras="super-gradients,plot",
        without_dependencies=("super-gradients==3.7.1", "data-gradients==0.3.2"),
    ),
    "detectron2": Recipe(
        ("python=3.12", "detectron2 0.6.* cpu*", "pytorch=2.10", *_OPENCV_LIBRARIES),
        extras="detectron2",
        pip=(*_LVIS, "hotcoco==1.3.0", "pyarrow"),
    ),
    "lightgbm": Recipe(
        ("python=3.12", "pytorch-cpu=2.10"),
        extras="lightgbm,fast,dask",
        pip=(
            "lightgbm==4.7.0",
            "imlightgbm==0.1.2",
            "catboost==1.2.8",
            _TRITON,
            "build",
            "hydra-core",
            "pandas",
            "scikit-learn",
            "shap",
            "statsmodels",
            *_FOR_MODELS,
        ),
    ),
    "nemo": Recipe(("python=3.11",), extras="nemo,plot", constraints="nemo.txt"),
    "detectron2_torch1": Recipe(
        (
            "python=3.10",
            "detectron2 0.6.* cpu_py310h10b8b27_3",
            "numpy<1.24",
            "pillow<10",
            "setuptools<70",
            *_OPENCV_LIBRARIES,
        ),
        extras="detectron2",
        pip=(*_LVIS, "numpy<1.24"),
    ),
    "super_gradients_oldest": Recipe(
        ("python=3.10", "pytorch-cpu=2.10", "torchvision * cpu*", "numpy=1.23", *_OPENCV_LIBRARIES),
        extras="super-gradients,plot",
        constraints="super_gradients_oldest.txt",
    ),
    "nemo_oldest": Recipe(
        ("python=3.11", "pytorch-cpu=2.10", "torchaudio * cpu*", "numpy=1.26"),
        extras="nemo,plot",
        # NeMo 2.2's older loader cannot read audio under NumPy 2, which later pyarrow needs.
        pip=("nemo-toolkit==2.2.1", "setuptools<81", "numpy<2", "pyarrow<21"),
    ),
    "lightgbm_oldest": Recipe(
        ("python=3.10", "pytorch-cpu=2.10", "numpy=1.26"),
        extras="lightgbm,fast,dask",
        pip=(
            "lightgbm==4.3.0",
            "build",
            "hydra-core",
            "pandas",
            "numba==0.59.1",
            _TRITON,
            "scikit-learn<1.6",
            "shap<0.47",
            "numpy<2",
            *_FOR_MODELS,
        ),
    ),
}
