"""A small RetinaNet from scratch, as a LazyConfig with checkrail's datasets and schedule.

Set the three variables that checkrail_faster_rcnn.yaml names, then:

    python -m tools.lazyconfig_train_net \\
        --config-file $(checkrail configs checkrail_lazy_retinanet) model.num_classes=3
"""

from detectron2.model_zoo import get_config

dataloader = get_config("common/data/coco.py").dataloader
dataloader.train.dataset.names = "checkrail/my_train"
dataloader.train.mapper.augmentations[0].short_edge_length = (240,)
dataloader.train.mapper.use_instance_mask = False
dataloader.train.total_batch_size = 4
dataloader.train.num_workers = dataloader.test.num_workers = 2
dataloader.test.dataset.names = "checkrail/my_valid"
dataloader.test.mapper.augmentations[0].short_edge_length = 240

model = get_config("common/models/retinanet.py").model
model.num_classes = 3
model.pixel_std = [57.4, 57.1, 58.4]
model.backbone.bottom_up.stages.depth = 18
model.backbone.bottom_up.stages.pop("stride_in_1x1")
model.backbone.bottom_up.stem.norm = model.backbone.bottom_up.stages.norm = "BN"
model.backbone.top_block.in_channels = 512
model.head.conv_dims = [64]

optimizer = get_config("common/optim.py").SGD
optimizer.lr = 0.01

lr_multiplier = {
    "_target_": "checkrail.detectron2.PiecewiseLinearParamScheduler",
    "knots": [0, 0.1, 1],  # fractions of the run
    "values": [0.1, 1, 0.01],  # multipliers of optimizer.lr
}

train = get_config("common/train.py").train
train.device = "cpu"
train.max_iter = 300
train.output_dir = "output/checkrail_lazy_retinanet"
