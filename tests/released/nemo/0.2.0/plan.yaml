# checkrail bucket plan, format 1. These keys go in NeMo's train_ds.
bucket_duration_bins: [[0.917, 9], [1.585, 7], [1.585, 236], [2.5, 236]]
bucket_batch_size: [219, 167, 17, 16]
