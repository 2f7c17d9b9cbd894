"""What a config asks of its datasets, from a YAML config or a LazyConfig."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from checkrail.detectron2.sources import data

_STOCK_MODELS = ("GeneralizedRCNN", "PanopticFPN", "RetinaNet")
_SEMANTIC = ("PanopticFPN", "SemanticSegmentor")
_WITHOUT_CLASSES = ("ProposalNetwork", "SemanticSegmentor")


@dataclass(frozen=True)
class Scorer:
    """The settings of a `COCOEvaluator` or an `LVISEvaluator`."""

    tasks: tuple[str, ...]
    """With none, it scores all that the model predicts."""

    sigmas: Sequence[float] | None

    def scores(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


@dataclass(frozen=True)
class Needs:
    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    filter_empty: bool = False
    min_keypoints: int = 0
    classes: int | None = None
    classes_key: str = ""
    stock_model: bool = False
    """A fork's model may be tested on other classes than it was trained on."""

    mask_format: str | None = None
    keypoints: int | None = None
    sigmas: Sequence[float] | None = None
    """`TEST.KEYPOINT_OKS_SIGMAS`. A LazyConfig has no such key."""

    scorers: tuple[Scorer, ...] | None = None
    """Only a LazyConfig names its evaluators."""

    tests_with_labels: bool = False
    """The test loader has a training mapper, as it has for a validation loss."""

    semantic: tuple[int, int] | None = None
    """The classes of semantic segmentation, and the label that is ignored."""

    crops_masks: bool = False
    reads_images: bool = False
    may_read_images: bool = False
    """For a loader that is built without a config."""

    stock_mapper: bool = False
    """Another mapper may read images, masks and boxes that stock's cannot."""

    sampler: str = "TrainingSampler"
    repeat_threshold: float | None = None
    total_batch_size: int | None = None
    groups_by_aspect: bool = True

    def with_mapper(self, mapper: Any) -> Needs:
        """A mapper that is given overrules the config."""
        if mapper is None:
            return replace(self, stock_mapper=True)
        if type(mapper) is not data().DatasetMapper:
            return replace(self, stock_mapper=False)
        masks = mapper.instance_mask_format if mapper.use_instance_mask else None
        if not mapper.is_train:
            return replace(self, stock_mapper=True)
        return replace(
            self, stock_mapper=True, mask_format=masks, crops_masks=mapper.recompute_boxes
        )


def of_config(cfg: Any) -> Needs:
    model, loader = cfg.MODEL, cfg.DATALOADER
    architecture = model.META_ARCHITECTURE
    counts = dict(_class_counts(model, "MODEL"))
    key = max(counts, key=counts.__getitem__)
    if architecture == "RetinaNet":
        key = "MODEL.RETINANET.NUM_CLASSES"
    elif architecture in _STOCK_MODELS or architecture.startswith(("CustomRCNN", "Generalized")):
        key = "MODEL.ROI_HEADS.NUM_CLASSES"
    head = model.SEM_SEG_HEAD
    keypoints, is_stock = model.ROI_KEYPOINT_HEAD, architecture in _STOCK_MODELS
    return Needs(
        train=_names(cfg.DATASETS.TRAIN),
        test=_names(cfg.DATASETS.TEST),
        filter_empty=loader.FILTER_EMPTY_ANNOTATIONS,
        min_keypoints=keypoints.MIN_KEYPOINTS_PER_IMAGE if model.KEYPOINT_ON else 0,
        classes=None if architecture in _WITHOUT_CLASSES else counts[key],
        classes_key=key,
        stock_model=is_stock and not model.get("RESET_CLS_TESTS"),
        mask_format=cfg.INPUT.MASK_FORMAT if model.MASK_ON else None,
        keypoints=keypoints.NUM_KEYPOINTS if model.KEYPOINT_ON else None,
        sigmas=list(cfg.TEST.KEYPOINT_OKS_SIGMAS),
        semantic=(head.NUM_CLASSES, head.IGNORE_VALUE) if architecture in _SEMANTIC else None,
        crops_masks=cfg.INPUT.CROP.ENABLED and model.MASK_ON,
        reads_images=True,
        stock_mapper=is_stock and "RRPN" not in model.PROPOSAL_GENERATOR.NAME,
        sampler=loader.SAMPLER_TRAIN,
        repeat_threshold=loader.REPEAT_THRESHOLD,
        total_batch_size=cfg.SOLVER.IMS_PER_BATCH,
        groups_by_aspect=loader.ASPECT_RATIO_GROUPING,
    )


def of_lazy_config(root: Any, loader: Any = None) -> Needs:
    """`loader` is the training loader's node, if that is not `dataloader.train`."""
    from omegaconf import OmegaConf

    def get(node: Any, path: str, default: Any = None) -> Any:
        found = None if node is None else OmegaConf.select(node, path)
        return default if found is None else found

    loader = get(root, "dataloader.train") if loader is None else loader
    keys = ("model.roi_heads.num_classes", "model.num_classes")
    key = next((key for key in keys if isinstance(get(root, key), int)), "")
    masks = get(loader, "mapper.instance_mask_format", "polygon")
    sampler, semantic = get(loader, "sampler"), None
    if target_of(get(root, "model")).endswith(_SEMANTIC):
        head = get(root, "model.sem_seg_head")
        semantic = get(head, "num_classes", 256), get(head, "ignore_value", -1)
    return Needs(
        train=_names(get(loader, "dataset.names", ())),
        test=_names(get(root, "dataloader.test.dataset.names", ())),
        filter_empty=get(loader, "dataset.filter_empty", True),
        min_keypoints=get(loader, "dataset.min_keypoints", 0),
        classes=get(root, key) if key else None,
        classes_key=key,
        stock_model=target_of(get(root, "model")).startswith("detectron2."),
        mask_format=masks if get(loader, "mapper.use_instance_mask") else None,
        keypoints=get(root, "model.roi_heads.keypoint_head.num_keypoints"),
        scorers=_lazy_scorers(get(root, "dataloader.evaluator")),
        semantic=semantic,
        crops_masks=get(loader, "mapper.recompute_boxes", False),
        reads_images=True,
        stock_mapper=target_of(get(loader, "mapper")).endswith(".DatasetMapper"),
        sampler=target_of(sampler).rpartition(".")[2] or "TrainingSampler",
        total_batch_size=get(loader, "total_batch_size"),
        groups_by_aspect=get(loader, "aspect_ratio_grouping", True),
    )


def target_of(node: Any) -> str:
    """The dotted name of what a LazyConfig's node calls, or ""."""
    target = node.get("_target_") if isinstance(node, Mapping) else None
    if target is None or isinstance(target, str):
        return target or ""
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _lazy_scorers(node: Any) -> tuple[Scorer, ...] | None:
    """None unless all of a LazyConfig's evaluators are detectron2's for COCO or LVIS."""
    if target_of(node).endswith(".DatasetEvaluators"):
        node = node.get("evaluators")
    scorers = []
    for evaluator in node if isinstance(node, Sequence) else [node]:
        target = target_of(evaluator)
        if not target.endswith((".COCOEvaluator", ".LVISEvaluator")):
            return None
        tasks = tuple(evaluator.get("tasks") or ())
        if target.endswith(".LVISEvaluator") and not tasks:
            tasks = ("bbox", "segm")
        scorers.append(Scorer(tasks, list(evaluator.get("kpt_oks_sigmas") or ())))
    return tuple(scorers)


def _names(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _class_counts(node: Mapping[str, Any], place: str) -> Iterator[tuple[str, int]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _class_counts(value, f"{place}.{key}")
        elif key == "NUM_CLASSES" and isinstance(value, int):
            yield f"{place}.{key}", value
