# Declares checkrail/my_train and checkrail/my_valid for detectron2.
# Relative paths start at this file; ${...} is an environment variable.

my_train:
  json_file: ${DETECTRON2_DATASETS}/train/coco.json
  image_root: ${DETECTRON2_DATASETS}/train/images

my_valid:
  json_file: ${DETECTRON2_DATASETS}/valid/coco.json
  image_root: ${DETECTRON2_DATASETS}/valid/images
