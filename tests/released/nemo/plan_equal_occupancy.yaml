# checkrail bucket plan, format 1. These keys go in NeMo's train_ds.
bucket_duration_bins: [[1.585, 4], [1.585, 7], [2.5, 7], [2.5, 9]]
bucket_batch_size: [188, 167, 117, 111]
max_tps: [5.26, 5.26, 4.08, 4.08]
