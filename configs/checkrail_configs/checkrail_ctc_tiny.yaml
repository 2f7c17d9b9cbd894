# A tiny Conformer-CTC model with 2D bucketing, for any NeMo training script:
#
#   python train.py --config-name=checkrail_ctc_tiny \
#       manifest=/path/to/train.json tokenizer_dir=/path/to/tokenizer
#
# The bins are estimated from the manifest. The filter logs what fits none of them.

manifest: ???
tokenizer_dir: ???
buckets: 12
batch_seconds: 60

trainer:
  accelerator: auto
  devices: 1
  max_steps: 100  # the last of model.optim.sched.knots belongs with this
  use_distributed_sampler: false
  logger: false
  enable_checkpointing: false

model:
  tokenizer:
    dir: ${tokenizer_dir}
    type: bpe

  train_ds:
    use_lhotse: true
    sample_rate: 16000
    shuffle: true
    shard_seed: 0  # All ranks share out one order. For tarred data, leave it at trng.
    concurrent_bucketing: false
    num_workers: 0
    use_bucketing: true
    bucket_duration_bins: ${checkrail.bins:${manifest},${tokenizer_dir},${buckets}}
    bucket_batch_size: ${checkrail.batch_sizes:${.bucket_duration_bins},${batch_seconds}}
    input_cfg:
      - type: checkrail_2d_filter
        input_cfg:
          - type: nemo
            manifest_filepath: ${manifest}

  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    sample_rate: 16000
    features: 40
    n_fft: 512

  encoder:
    _target_: nemo.collections.asr.modules.ConformerEncoder
    feat_in: 40
    n_layers: 2
    d_model: 64
    n_heads: 2
    conv_kernel_size: 9

  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: 64
    num_classes: -1
    vocabulary: []

  optim:
    name: adamw
    lr: 0.003
    sched:
      name: PiecewiseLinear
      knots: [0, 10, 100]  # steps
      values: [0.1, 1.0, 0.1]  # multipliers of lr
