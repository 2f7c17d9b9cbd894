# A small Faster R-CNN from scratch, on datasets that checkrail serves.
#
#   export DETECTRON2_ENV_MODULE=checkrail.detectron2
#   export CHECKRAIL_DATASETS=$(checkrail configs checkrail_datasets)
#   export DETECTRON2_DATASETS=/path/to/data
#   python -m tools.train_net --config-file $(checkrail configs checkrail_faster_rcnn) \
#       MODEL.ROI_HEADS.NUM_CLASSES 3
#
# It runs on a CPU as it stands; add MODEL.DEVICE cuda for a GPU.

DATASETS:
  TRAIN: ("checkrail/my_train",)
  TEST: ("checkrail/my_valid",)
DATALOADER:
  NUM_WORKERS: 2
INPUT:
  MIN_SIZE_TRAIN: (240,)
  MIN_SIZE_TEST: 240
MODEL:
  DEVICE: cpu
  META_ARCHITECTURE: GeneralizedRCNN
  PIXEL_STD: [57.4, 57.1, 58.4]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
    FREEZE_AT: 0
  RESNETS:
    DEPTH: 18
    NORM: BN
    RES2_OUT_CHANNELS: 64
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 64
  ANCHOR_GENERATOR:
    SIZES: [[16, 32], [48, 64], [96, 160]]
  RPN:
    IN_FEATURES: [p3, p4, p5]
    PRE_NMS_TOPK_TRAIN: 500
    PRE_NMS_TOPK_TEST: 500
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NAME: StandardROIHeads
    NUM_CLASSES: 3
    IN_FEATURES: [p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    FC_DIM: 256
    POOLER_RESOLUTION: 7
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.01
  WARMUP_ITERS: 50
  STEPS: (240,)
  MAX_ITER: 300
OUTPUT_DIR: output/checkrail_faster_rcnn
VERSION: 2
