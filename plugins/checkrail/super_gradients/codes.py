"""The codes of the SuperGradients plugin's findings."""

from checkrail.core.codes import ErrorCode, InfoCode, WarningCode

# The loss and the collate function

SWAPPED_LAYOUT = ErrorCode("swapped-layout", "Targets are in another format than is read")
DOUBTFUL_LAYOUT = ErrorCode(
    "doubtful-layout", "Many targets in a row make better sense as corners than as centres"
)
OTHER_HEAD = ErrorCode("other-head", "The loss was given another kind of model's output")
CLASS_COUNT = ErrorCode("class-count", "The head and the loss have different numbers of classes")
IRREGULAR_ANCHORS = ErrorCode("irregular-anchors", "The head's anchors are no regular grid")
IMAGE_SHAPE = ErrorCode("image-shape", "The images of a batch differ in shape")
TARGET_SHAPE = ErrorCode("target-shape", "Targets are not one row for each box")
TARGET_NORMALIZED = ErrorCode("target-normalized", "Targets are fractions, and not pixels")
TARGET_NOT_NORMALIZED = ErrorCode("target-not-normalized", "Targets are pixels, and not fractions")
TARGET_NOT_FINITE = ErrorCode("target-not-finite", "A target holds NaN or infinity")
TARGET_NEGATIVE_SIZE = ErrorCode("target-negative-size", "A target has a negative width or height")
TARGET_IMAGE_INDEX = ErrorCode("target-image-index", "A target names no image of its batch")
TARGET_CLASS_FRACTION = ErrorCode("target-class-fraction", "A target's class is no whole number")
TARGET_CLASS_RANGE = ErrorCode("target-class-range", "A target's class is not one of the head's")
PREDICTIONS_NOT_FINITE = ErrorCode(
    "predictions-not-finite", "The model gives NaN or infinity, and training cannot recover"
)

PREDICTIONS_OVERFLOW = WarningCode(
    "predictions-overflow",
    "The model gave NaN or infinity under mixed precision, or in validation",
    outcome=(
        "That batch's loss is NaN, as in stock, so a gradient scaler skips the step and validation "
        "reports NaN. Training stops after 50 such batches in a row."
    ),
)
BOXES_UNASSIGNED = WarningCode(
    "boxes-unassigned",
    "Boxes got no anchor, as `assign_nearest` is off or an image has more boxes than anchors",
    outcome=(
        "With `assign_nearest` off, the loss is stock's, as was asked. With it on, every anchor of "
        "that image learns a box of its own, and none is trained as background."
    ),
)

# The trainer and its checkpoints

METRIC_MISREADS = ErrorCode("metric-misreads", "A metric's settings cannot score these targets")
PIXELS_DIFFER = ErrorCode("pixels-differ", "Loaders, or a loader and a model, differ in pixels")
CLASSES_DIFFER = ErrorCode("classes-differ", "Loaders, or a loader and a model, differ in classes")
UNNAMED_CLASSES = ErrorCode("unnamed-classes", "The model or the loss has more classes than names")
BAD_CHECKPOINT = ErrorCode("bad-checkpoint", "A checkpoint cannot be exported as that model")
EXPORT_DIFFERS = ErrorCode("export-differs", "The ONNX file does not give the model's boxes")

# The sampler

REPEAT_CAPPED = WarningCode(
    "repeat-capped",
    "A repeat factor is above `max_repeat`",
    outcome="Those images come up `max_repeat` times as often as the least repeated ones.",
)
SHORT_EPOCH = WarningCode(
    "short-epoch",
    "`num_samples` is too small to hold every image and the repeats",
    outcome="An epoch has that length and the full balance. Each epoch leaves out other images.",
)

# YOLO-format files

NO_DATA_YAML = ErrorCode("no-data-yaml", "A folder holds no data.yaml, or several")
NO_IMAGES = ErrorCode("no-images", "A split does not exist, or has no usable image")
NO_LABELS = ErrorCode("no-labels", "A split has no label file, or no box in any of them")
LABEL_SYNTAX = ErrorCode("label-syntax", "A line is neither a box nor a polygon")
LABEL_PIXELS = ErrorCode("label-pixels", "A line is in pixels, and not in fractions of the image")
LABEL_NOT_FINITE = ErrorCode("label-not-finite", "A line holds NaN or infinity")
LABEL_NEGATIVE_SIZE = ErrorCode("label-negative-size", "A line has a negative width or height")
LABEL_KIND = ErrorCode("label-kind", "A split's long lines are pose or tracking labels")
LABEL_CORNERS = ErrorCode("label-corners", "A split's boxes start with a corner, not a centre")
LABEL_MISNAMED = ErrorCode("label-misnamed", "An image's label file has a slightly different path")
CLASS_ORDER = ErrorCode(
    "class-order", "A classes.txt gives a class another number than its name has"
)
IMAGE_BITS = ErrorCode(
    "image-bits", "It is not known how many bits of a 16-bit image count, or it uses more than that"
)
FLAT_IMAGE = ErrorCode("flat-image", "Most of a split's 16-bit images have no contrast in 8 bits")

DUPLICATE_BOX = WarningCode(
    "duplicate-box", "A line repeats an earlier one", outcome="The box is used once."
)
BOX_OUTSIDE = WarningCode(
    "box-outside",
    "Over a quarter of a box is outside its image",
    outcome="The part that is inside the image is used.",
)
SPLIT_OVERLAP = WarningCode(
    "split-overlap",
    "Training images are also in the validation or test split",
    outcome="They are left out of training, so that the scores are those of unseen images.",
)
NOT_AN_IMAGE = WarningCode(
    "not-an-image",
    "A file among the images has neither an image's suffix nor labels of its own",
    outcome="It is left out. No box is lost.",
)
ORPHAN_LABEL = WarningCode(
    "orphan-label",
    "A label file has no image",
    outcome="It is left out, as there is nothing to train on. All images that exist are used.",
)
MISSING_LABEL = WarningCode(
    "missing-label",
    "An image has no label file",
    outcome="It is used as an image with no objects, which is what the YOLO format means by that.",
)
ABSENT_CLASS = WarningCode(
    "absent-class",
    "A class has no box in the training split",
    outcome="All classes keep their numbers, and all boxes are trained on.",
)
TEST_SPLIT_SKIPPED = WarningCode(
    "test-split-skipped",
    "The test split is absent or has no labels",
    outcome="The other splits are checked. Training needs none, and a loader for it is refused.",
)

SAME_SOURCE = InfoCode("same-source", "`train` and another split name the very same folder or list")
BACKGROUND_IMAGE = InfoCode(
    "background-image", "An empty label file marks an image with no objects"
)
CLASSES_RENAMED = InfoCode("classes-renamed", "A classes.txt has other names for the same numbers")
KEYPOINTS_IGNORED = InfoCode("keypoints-ignored", "Of pose labels, only the boxes are used")
IMAGES_IGNORED = InfoCode(
    "images-ignored", "Images are left out, as `ignore_empty_annotations` asks"
)
BOXES_IGNORED = InfoCode("boxes-ignored", "Boxes are left out, as `class_ids_to_ignore` asks")
