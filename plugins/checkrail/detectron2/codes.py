"""The codes of the detectron2 plugin's findings, and the logger that prints them."""

from __future__ import annotations

import logging

from checkrail.core.codes import ErrorCode, InfoCode, WarningCode
from checkrail.core.errors import BadTypeError, CheckrailError

# A child of detectron2's logger, so that it reaches the console and log.txt.
logger = logging.getLogger("detectron2.checkrail")


class DamagedStoreError(CheckrailError):
    """Never an IndexError, which iteration would take for the end of the records."""


NOT_COCO = ErrorCode("not-coco", "A file is not a COCO or LVIS file")
COCO_FIELD = ErrorCode("coco-field", "A field of an entry is missing or cannot be used")
COCO_BBOX = ErrorCode("coco-bbox", "A box is not four numbers, or has a negative size")
COCO_NOT_FINITE = ErrorCode("coco-not-finite", "An entry holds NaN or infinity")
COCO_IGNORE = ErrorCode("coco-ignore", "An annotation has `ignore`, which detectron2 refuses")
COCO_UNKNOWN_CATEGORY = ErrorCode("coco-unknown-category", "A category id is not among the classes")
COCO_ID_CLASH = ErrorCode("coco-id-clash", "Two different images or categories have one id")
COCO_MASK = ErrorCode("coco-mask", "Masks are needed, and one is faulty or in another format")
COCO_NO_MASK = ErrorCode("coco-no-mask", "Masks are needed, and an object has none")
IMAGE_SIZE = ErrorCode("image-size", "An image loads with another size than the file gives")
IMAGE_DEPTH = ErrorCode("image-depth", "An image has more bits than detectron2's mapper keeps")
KEYPOINT_COUNT = ErrorCode("keypoint-count", "An object has other keypoints than the model")
BAD_RECORD = ErrorCode("bad-record", "A record lacks what the mapper or an evaluator needs")
MIX_USE = ErrorCode("mix-use", "A mix is used where its ratios or batches would not hold")
RECORD_READ_ONLY = ErrorCode("record-read-only", "A write into a shared record", BadTypeError)
DATASET_EMPTY = ErrorCode("dataset-empty", "A dataset has nothing to train on")
NOT_RECORDS = ErrorCode("not-records", "A named dataset is not a list of records")
METADATA_CONFLICT = ErrorCode(
    "metadata-conflict", "Classes or other metadata contradict each other"
)
NOT_A_STORE = ErrorCode("not-a-store", "A file does not start as a store does", DamagedStoreError)
STORE_DAMAGED = ErrorCode(
    "store-damaged", "A store's index or record is damaged", DamagedStoreError
)
STORE_TOO_NEW = ErrorCode("store-too-new", "A later checkrail wrote the store", DamagedStoreError)
STORE_REPLACED = ErrorCode(
    "store-replaced", "A store was rebuilt after its list was pickled", CheckrailError
)
NEEDS_PICKLE = ErrorCode("needs-pickle", "Records need `allow_pickle` to be written or read")
CANNOT_PICKLE = ErrorCode("cannot-pickle", "Not even pickle can store a record", BadTypeError)

COCO_ANNOTATION_ID = WarningCode(
    "coco-annotation-id",
    "An annotation's id is missing, unusable or repeated",
    outcome="Training keeps the annotation. A `checkrail/` name is scored on a copy with new ids.",
)
COCO_REPEATED = WarningCode(
    "coco-repeated",
    "The same image or category is listed twice",
    outcome="It is used once, with all its annotations.",
)
COCO_UNKNOWN_IMAGE = WarningCode(
    "coco-unknown-image",
    "An annotation belongs to no listed image",
    outcome="It is left out, as in stock. The listed images are used with their own annotations.",
)
COCO_STRAY_POINTS = WarningCode(
    "coco-stray-points",
    "Beside whole polygons, a mask has one of under three points",
    outcome="That polygon encloses nothing and is left out. The mask is made of the others.",
)
DATASET_NOT_SHARED = WarningCode(
    "dataset-not-shared",
    "detectron2 has to merge a dataset with proposals or with a stock name",
    outcome="It gets a plain list of the same records, which takes the memory that stock's takes.",
)
STORE_REBUILT = WarningCode(
    "store-rebuilt",
    "A cached store is damaged",
    outcome="It is built again from its source.",
)
COCO_POLYGON = WarningCode(
    "coco-polygon",
    "An annotation has no whole polygon, or a polygon has an odd number of values",
    outcome="Its box is trained and scored, with no mask. A config that needs masks is refused.",
)
COCO_BOX_ONLY = WarningCode(
    "coco-box-only",
    "An object has no mask where others have one, or a run-length mask does not fit its image",
    outcome="Boxes train as they should. A config that needs masks is refused.",
)
COCO_KEYPOINTS = WarningCode(
    "coco-keypoints",
    "Annotations have different numbers of keypoints",
    outcome="Boxes and masks train as they should. A config that needs keypoints is refused.",
)
COCO_CLASS_NAME = WarningCode(
    "coco-class-name",
    "A class that is used has the name of a later one",
    outcome="Both train. A `checkrail/` test set scores the earlier one as `name (number)`.",
)
LVIS_FREQUENCY = WarningCode(
    "lvis-frequency",
    "An LVIS category has no frequency group",
    outcome="Training does without it. As a test set, the file is refused.",
)

NUMBER_AS_TEXT = InfoCode("number-as-text", "A number or id is written as text, and read as meant")
COCO_BOM = InfoCode("coco-bom", "A file starts with a byte order mark, which is ignored")
COCO_EVALUATION = InfoCode(
    "coco-evaluation", "A field that only evaluation needs is missing; the corrected copy has it"
)
COCO_NO_SIZE = InfoCode(
    "coco-no-size", "An image's width or height is 0, and is read from the image"
)
TEST_BOXES_ONLY = InfoCode(
    "test-boxes-only", "A test set has none of the masks or keypoints that the model predicts"
)
COCO_RUN_LENGTH = InfoCode("coco-run-length", "A file has masks that need the bitmask format")
COCO_UNUSED_CLASS = InfoCode(
    "coco-unused-class", "A class without annotations has the name of a later one"
)
COCO_CHANGED = InfoCode("coco-changed", "`repair` changed a value")
COCO_REMOVED = InfoCode("coco-removed", "`repair` removed an entry")
DATASET_AS_LIST = InfoCode("dataset-as-list", "Code that may edit the records gets a plain list")
HOLDS_PICKLES = InfoCode("holds-pickles", "A store opens only with `allow_pickle`")
