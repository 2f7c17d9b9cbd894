"""What a config asks of its datasets, from a YAML config or a LazyConfig."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from checkrail.core.codes import BAD_CALL
from checkrail.detectron2.datasets.sources import data

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from omegaconf import DictConfig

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
    """The defaults are those of a caller that has no config."""

    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    filter_empty: bool = False
    min_keypoints: int = 0
    classes: int | None = None
    classes_key: str = ""
    """The config's key for `classes`, for messages."""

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
    """True for every loader that is built from a config."""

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
        if mapper is not None and type(mapper) is not data().DatasetMapper:
            return replace(self, stock_mapper=False)
        if mapper is None or not mapper.is_train:
            return replace(self, stock_mapper=True)
        masks = mapper.instance_mask_format if mapper.use_instance_mask else None
        return replace(
            self, stock_mapper=True, mask_format=masks, crops_masks=mapper.recompute_boxes
        )


def needs_of(cfg: Any) -> Needs:
    keys = cfg.keys() if isinstance(cfg, Mapping) else ()
    if "DATASETS" in keys:
        return of_config(cfg)
    if "dataloader" in keys:
        return of_lazy_config(cfg)
    raise BAD_CALL.refusal(
        place="check_config",
        problem=f"The {type(cfg).__name__} has neither DATASETS nor dataloader.",
        remedy="Give a whole config of detectron2's.",
    )


def of_config(cfg: CfgNode) -> Needs:
    model, loader = cfg.MODEL, cfg.DATALOADER
    architecture = model.META_ARCHITECTURE
    is_stock = architecture in _STOCK_MODELS
    classes_key, classes = _class_count(model)
    keypoints, min_keypoints, semantic = None, 0, None
    if model.KEYPOINT_ON:
        keypoints = model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        min_keypoints = model.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
    if architecture in _SEMANTIC:
        semantic = model.SEM_SEG_HEAD.NUM_CLASSES, model.SEM_SEG_HEAD.IGNORE_VALUE
    return Needs(
        train=_names(cfg.DATASETS.TRAIN),
        test=_names(cfg.DATASETS.TEST),
        filter_empty=loader.FILTER_EMPTY_ANNOTATIONS,
        min_keypoints=min_keypoints,
        classes=classes,
        classes_key=classes_key,
        # With that key, Detic and its forks give the model other classes for each test set.
        stock_model=is_stock and not model.get("RESET_CLS_TESTS"),
        mask_format=cfg.INPUT.MASK_FORMAT if model.MASK_ON else None,
        keypoints=keypoints,
        sigmas=list(cfg.TEST.KEYPOINT_OKS_SIGMAS),
        semantic=semantic,
        crops_masks=cfg.INPUT.CROP.ENABLED and model.MASK_ON,
        reads_images=True,
        stock_mapper=is_stock and "RRPN" not in model.PROPOSAL_GENERATOR.NAME,
        sampler=loader.SAMPLER_TRAIN,
        repeat_threshold=loader.REPEAT_THRESHOLD,
        total_batch_size=cfg.SOLVER.IMS_PER_BATCH,
        groups_by_aspect=loader.ASPECT_RATIO_GROUPING,
    )


def of_lazy_config(root: DictConfig, loader: DictConfig | None = None) -> Needs:
    """`loader` is the training loader's node, if that is not `dataloader.train`."""
    if loader is None:
        loader = _get(root, "dataloader.train")
    model = target_of(_get(root, "model"))
    classes_key, classes = _lazy_class_count(root)
    mask_format = semantic = None
    if _get(loader, "mapper.use_instance_mask"):
        mask_format = _get(loader, "mapper.instance_mask_format", "polygon")
    if model.endswith(_SEMANTIC):
        head = _get(root, "model.sem_seg_head")
        semantic = _get(head, "num_classes", 256), _get(head, "ignore_value", -1)
    sampler = target_of(_get(loader, "sampler")).rpartition(".")[2]
    return Needs(
        train=_names(_get(loader, "dataset.names", ())),
        test=_names(_get(root, "dataloader.test.dataset.names", ())),
        filter_empty=_get(loader, "dataset.filter_empty", True),
        min_keypoints=_get(loader, "dataset.min_keypoints", 0),
        classes=classes,
        classes_key=classes_key,
        stock_model=model.startswith("detectron2."),
        mask_format=mask_format,
        keypoints=_get(root, "model.roi_heads.keypoint_head.num_keypoints"),
        scorers=_lazy_scorers(_get(root, "dataloader.evaluator")),
        semantic=semantic,
        crops_masks=_get(loader, "mapper.recompute_boxes", False),
        reads_images=True,
        stock_mapper=target_of(_get(loader, "mapper")).endswith(".DatasetMapper"),
        sampler=sampler or "TrainingSampler",
        total_batch_size=_get(loader, "total_batch_size"),
        groups_by_aspect=_get(loader, "aspect_ratio_grouping", True),
    )


def target_of(node: object) -> str:
    """The dotted name of what a LazyConfig's node calls, or ""."""
    if not isinstance(node, Mapping) or node.get("_target_") is None:
        return ""
    target = node["_target_"]
    if isinstance(target, str):
        return target
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _get(node: DictConfig | None, path: str, default: object = None) -> Any:
    from omegaconf import OmegaConf

    if node is None:
        return default
    found = OmegaConf.select(node, path)
    return default if found is None else found


def _class_count(model: CfgNode) -> tuple[str, int | None]:
    """The key that gives the number of a model's object classes, and that number."""
    architecture = model.META_ARCHITECTURE
    if architecture in _WITHOUT_CLASSES:
        return "", None
    if architecture == "RetinaNet":
        return "MODEL.RETINANET.NUM_CLASSES", model.RETINANET.NUM_CLASSES
    if architecture in _STOCK_MODELS or architecture.startswith(("CustomRCNN", "Generalized")):
        return "MODEL.ROI_HEADS.NUM_CLASSES", model.ROI_HEADS.NUM_CLASSES
    # An unknown model may go by any of these keys, so only the largest is a certain limit.
    return max(_class_counts(model, "MODEL"), key=lambda pair: pair[1])


def _lazy_class_count(root: DictConfig) -> tuple[str, int | None]:
    for key in ("model.roi_heads.num_classes", "model.num_classes"):
        if isinstance(_get(root, key), int):
            return key, _get(root, key)
    return "", None


def _lazy_scorers(node: Any) -> tuple[Scorer, ...] | None:
    """None unless all of a LazyConfig's evaluators are detectron2's for COCO or LVIS."""
    if target_of(node).endswith(".DatasetEvaluators"):
        node = node.get("evaluators")
    if not isinstance(node, Sequence):
        node = [node]
    scorers = []
    for evaluator in node:
        target = target_of(evaluator)
        if not target.endswith((".COCOEvaluator", ".LVISEvaluator")):
            return None
        tasks = tuple(evaluator.get("tasks") or ())
        if target.endswith(".LVISEvaluator") and not tasks:
            tasks = ("bbox", "segm")
        scorers.append(Scorer(tasks, list(evaluator.get("kpt_oks_sigmas") or ())))
    return tuple(scorers)


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _class_counts(node: Mapping[str, object], place: str) -> Iterator[tuple[str, int]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _class_counts(value, f"{place}.{key}")
        elif key == "NUM_CLASSES" and isinstance(value, int):
            yield f"{place}.{key}", value
