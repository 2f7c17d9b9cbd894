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
    checkrail:
      skip_bad: false
      bucket_duration_bins:
      - - 0.4
        - 9
      - - 0.5
        - 9
      - - 0.55
        - 9
      - - 0.6
        - 9
      - - 0.7
        - 9
      - - 0.8
        - 9
      - - 0.85
        - 9
      - - 0.9
        - 9
      - - 0.95
        - 9
      - - 1.0
        - 9
      - - 1.1
        - 9
      - - 1.15
        - 9
      - - 1.2
        - 9
      - - 1.3
        - 9
      - - 1.4
        - 9
      - - 2.0
        - 10
      bucket_batch_size:
      - 87
      - 70
      - 64
      - 59
      - 50
      - 44
      - 41
      - 39
      - 37
      - 35
      - 32
      - 31
      - 29
      - 27
      - 25
      - 17
      measured_for_bytes: 25165824
    defer_setup: true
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
