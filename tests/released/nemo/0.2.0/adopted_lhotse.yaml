# Written by checkrail nemo adopt.
model:
  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: 8
    num_classes: 10
    vocabulary:
    - '0'
    - '1'
    - '2'
    - '3'
    - '4'
    - '5'
    - '6'
    - '7'
    - '8'
    - '9'
  encoder:
    _target_: nemo.collections.asr.modules.ConformerEncoder
    d_model: 8
    feat_in: 8
    n_heads: 1
    n_layers: 1
  labels:
  - '0'
  - '1'
  - '2'
  - '3'
  - '4'
  - '5'
  - '6'
  - '7'
  - '8'
  - '9'
  optim:
    lr: 1.0
    name: sgd
    sched:
      name: CosineAnnealing
  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    features: 8
  sample_rate: 16000
  train_ds:
    batch_size: 4
    labels:
    - '0'
    - '1'
    - '2'
    - '3'
    - '4'
    - '5'
    - '6'
    - '7'
    - '8'
    - '9'
    manifest_filepath: m.json
    sample_rate: 16000
    shuffle: true
    use_lhotse: true
    concurrent_bucketing: false
    input_cfg:
    - type: checkrail_2d_filter
    shard_seed: 0
    checkrail:
      bucket_duration_bins:
      - 0.8
      - 1.4
      bucket_batch_size:
      - 20
      - 12
  validation_ds:
    batch_size: 4
    labels:
    - '0'
    - '1'
    - '2'
    - '3'
    - '4'
    - '5'
    - '6'
    - '7'
    - '8'
    - '9'
    manifest_filepath: dev.json
    sample_rate: 16000
    shuffle: true
trainer:
  accelerator: cpu
  devices: 1
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
  logger: false
  max_epochs: 2
  max_steps: -1
  num_sanity_val_steps: 0
  use_distributed_sampler: false
