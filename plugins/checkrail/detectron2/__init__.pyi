# The public names. __init__.py reads this list, and imports each on first use.
from .catalog import open_dataset as open_dataset
from .catalog import wrap_dataset as wrap_dataset
from .coco_loader import load_coco as load_coco
from .config_check import check_config as check_config
from .framework import setup_environment as setup_environment
from .sampler import PlainIndexSampler as PlainIndexSampler
from .scheduler import PiecewiseLinearParamScheduler as PiecewiseLinearParamScheduler
from .serialized_list import SerializedList as SerializedList
