"""How to install detectron2, and which kinds of plugin it takes."""

from checkrail.core.discovery import Framework, Kind, register

FRAMEWORK = Framework(
    module="detectron2",
    install_hint=(
        "Install detectron2 from conda-forge or from source, "
        "and checkrail with the extra [detectron2]."
    ),
    kinds={
        "datasets": Kind(
            'DATASETS.TRAIN: ("{name}/<dataset>",)  # DETECTRON2_ENV_MODULE=checkrail.detectron2',
            "checkrail.detectron2.catalog:add_datasets",
        ),
        "targets": Kind("_target_: {target}"),
    },
)


def setup_environment() -> None:
    """Add the `checkrail/<name>` datasets to detectron2's catalog.

    detectron2 calls this on import when `DETECTRON2_ENV_MODULE=checkrail.detectron2`.

    Examples:
        >>> from detectron2.data import DatasetCatalog
        >>> setup_environment()
        >>> "checkrail/coco_2017_train" in DatasetCatalog
        True
    """
    register(FRAMEWORK.module)
