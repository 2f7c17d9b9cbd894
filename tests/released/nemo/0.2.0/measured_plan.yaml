# checkrail bucket plan, format 1. These keys go in NeMo's train_ds.
bucket_duration_bins: [[0.917, 9], [1.585, 7], [1.585, 236], [2.5, 236]]
bucket_batch_size: [27, 16, 15, 9]
# Sizes for 48 MiB less 10%, with precision 32 and adamw. 4 of 4 bins were measured, on a CPU.
