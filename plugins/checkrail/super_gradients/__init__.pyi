# The public names. __init__.py reads this list, and imports each on first use.
from .callbacks import CheckedEarlyStop as CheckedEarlyStop
from .callbacks import SamplerEpochCallback as SamplerEpochCallback
from .collate import CheckedDetectionCollateFN as CheckedDetectionCollateFN
from .dataset import CheckedYoloDataset as CheckedYoloDataset
from .images import load_image as load_image
from .loaders import balanced_roboflow_train as balanced_roboflow_train
from .loaders import checked_yolo_train as checked_yolo_train
from .loaders import checked_yolo_val as checked_yolo_val
from .loss import CheckedPPYoloELoss as CheckedPPYoloELoss
from .metric import detection_metric as detection_metric
from .sampler import RepeatFactorSampler as RepeatFactorSampler
from .scheduler import PiecewiseLinearLRScheduler as PiecewiseLinearLRScheduler
