"""`${checkrail.num_classes:PATH}`, for recipes."""

from __future__ import annotations

from checkrail.core.options import Options
from checkrail.super_gradients.yolo.data_yaml import DataYaml


def num_classes(data_yaml: str | None) -> int:
    """The number of classes that a data.yaml names."""
    with Options("checkrail.num_classes") as options:
        if data_yaml is None:
            options.refuse(
                "data_yaml",
                None,
                problem="It is not set.",
                remedy="Give it, or data_dir and num_classes.",
            )
    return len(DataYaml.read(options.path("data_yaml", str(data_yaml))).names)
