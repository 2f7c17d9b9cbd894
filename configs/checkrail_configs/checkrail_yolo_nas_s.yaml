# YOLO-NAS-S from scratch on YOLO-format labels, with checkrail's loss, sampler and schedule.
#
#   python -m super_gradients.train_from_recipe --config-name=checkrail_yolo_nas_s \
#       data_yaml=/path/to/data.yaml
#
# Without a data.yaml, give num_classes, and a data_dir that holds train/images, train/labels,
# valid/images and valid/labels.

defaults:
  - training_hyperparams: coco2017_yolo_nas_train_params
  - checkpoint_params: default_checkpoint_params
  - arch_params: yolo_nas_s_arch_params
  - variable_setup
  - _self_

data_yaml: null
data_dir: null
num_classes: ${checkrail.num_classes:${data_yaml}}
image_size: 640
# A list of names, such as [cat, dog], or their number, which keeps those of data_yaml.
class_names: ${num_classes}

architecture: yolo_nas_s
experiment_name: checkrail_yolo_nas_s
# Stock's default is a folder in site-packages.
ckpt_root_dir: checkpoints
multi_gpu: Off
num_gpus: 1

arch_params:
  num_classes: ${num_classes}

training_hyperparams:
  max_epochs: 100
  loss: CheckedPPYoloELoss
  criterion_params:
    num_classes: ${num_classes}
    use_static_assigner: False

  initial_lr: 5.0e-4
  lr_warmup_steps: 0
  lr_mode: PiecewiseLinearLRScheduler
  # In epochs. The warm-up ends just before the first epoch does, so that epochs=1 works too.
  lr_knots: [0, 0.99, '${training_hyperparams.max_epochs}']
  lr_values: [0.1, 1.0, 0.1]  # multipliers of initial_lr

  ema_params:
    decay: 0.9

  valid_metrics_list:
    - _target_: checkrail.super_gradients.detection_metric
      num_classes: ${num_classes}
      iou_thres: [0.5, 0.95]

train_dataloader: checked_yolo_train
val_dataloader: checked_yolo_val

dataset_params:
  _convert_: all

  train_dataset_params:
    data_dir: ${data_dir}
    data_yaml: ${data_yaml}
    split: train
    images_dir: null
    labels_dir: null
    classes: ${class_names}
    input_dim: ["${image_size}", "${image_size}"]
    transforms:
      - DetectionHSV: {prob: 0.5, hgain: 5, sgain: 30, vgain: 30}
      - DetectionHorizontalFlip: {prob: 0.5}
      - DetectionPaddedRescale:
          input_dim: ${dataset_params.train_dataset_params.input_dim}
      - DetectionStandardize: {max_value: 255.0}
      - DetectionTargetsFormatTransform:
          input_dim: ${dataset_params.train_dataset_params.input_dim}
          output_format: LABEL_CXCYWH

  train_dataloader_params:
    sampler:
      RepeatFactorSampler:
        mode: irfs
    drop_last: False
    batch_size: 16
    num_workers: 2

  val_dataset_params:
    data_dir: ${data_dir}
    data_yaml: ${data_yaml}
    split: valid
    images_dir: null
    labels_dir: null
    classes: ${class_names}
    input_dim: ["${image_size}", "${image_size}"]
    transforms:
      - DetectionPaddedRescale:
          input_dim: ${dataset_params.val_dataset_params.input_dim}
      - DetectionStandardize: {max_value: 255.0}
      - DetectionTargetsFormatTransform:
          input_dim: ${dataset_params.val_dataset_params.input_dim}
          output_format: LABEL_CXCYWH

  val_dataloader_params:
    batch_size: 16
    num_workers: 2
