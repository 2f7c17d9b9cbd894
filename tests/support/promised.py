"""What the user docs show. Taking something from these lists needs a step in CHANGELOG.md."""

_SUPER_GRADIENTS_PLUGINS = (
    "CheckedDetectionCollateFN CheckedEarlyStop CheckedPPYoloELoss CheckedYoloDataset "
    "PiecewiseLinearLRScheduler RepeatFactorSampler SamplerEpochCallback "
    "balanced_roboflow_train checked_yolo_train checked_yolo_val"
)
NAMES = {
    "checkrail": "register",
    "checkrail.core": (
        "CheckrailError PiecewiseLinear checked_cast checked_index checked_product partition"
    ),
    "checkrail.super_gradients": f"{_SUPER_GRADIENTS_PLUGINS} detection_metric load_image",
    "checkrail.detectron2": (
        "PiecewiseLinearParamScheduler PlainIndexSampler SerializedList check_config load_coco "
        "open_dataset setup_environment wrap_dataset"
    ),
    "checkrail.lightgbm": (
        "ChunkedObjective Classifier DaskClassifier Regressor cv objective preflight train"
    ),
}
# The classes inside stored estimators, objectives and schedules, after "checkrail.".
PATHS = {
    "core": "core.schedule:PiecewiseLinear",
    "super_gradients": "super_gradients.scheduler:PiecewiseLinearLRScheduler",
    "detectron2": "detectron2.scheduler:PiecewiseLinearParamScheduler",
    "lightgbm": (
        "lightgbm.losses:Focal lightgbm.losses:CrossEntropy lightgbm.chunked:ChunkedObjective "
        "lightgbm.autograd:Differentiated lightgbm.derivatives.fobj:Fobj "
        "lightgbm.classifier:Classifier lightgbm.dask_classifier:DaskClassifier "
        "lightgbm.regressor:Regressor lightgbm.formula:Formula "
        "lightgbm.derivatives.fobj:LabelsFirst"
    ),
    "nemo": "nemo.scheduler:PiecewiseLinearScheduler",
}
PLUGINS = {
    "super_gradients": f"{_SUPER_GRADIENTS_PLUGINS} checkrail.num_classes",
    "detectron2": (
        "checkrail PiecewiseLinearParamScheduler PlainIndexSampler SerializedList load_coco"
    ),
    "lightgbm": "focal cross_entropy formula PiecewiseLinear",
    "nemo": "checkrail_2d_filter checkrail.bins checkrail.batch_sizes PiecewiseLinear",
}
CORPUS = "--tokenizer --prompt-format --text-field --lang-field --json"
FLAGS = {
    "list": "--json",
    "configs": "",
    "cache": "--clear",
    "super-gradients check": "--plot --samples --json",
    "super-gradients export": "--model --output -o --image",
    "detectron2 check": "--config-file --image-root --mask-format --format --json",
    "detectron2 pack": "--output -o --skip-bad --format --json",
    "detectron2 repair": "--output -o --skip-bad --classes-of --image-root --format --json",
    "detectron2 verify": "--json",
    "lightgbm train": "",
    "lightgbm predict": "",
    "lightgbm check": "--json",
    "nemo adopt": "--output -o --bins --memory",
    "nemo batch-sizes": "--bins --memory --output -o --json",
    "nemo check": f"{CORPUS} --config --no-audio",
    "nemo estimate": (
        f"{CORPUS} --buckets --output -o --method --sub-buckets --audio-weight --min-duration "
        "--max-duration --outlier-deviations --perturb-speed --budget --fits --skip-bad --plot "
        "--quadratic-duration --token-seconds --joint-weight --config"
    ),
}

# A callable's arguments in order, or a collection of config keys.
ARGUMENTS = {
    "super_gradients": {
        ":CheckedPPYoloELoss": (
            "num_classes use_varifocal_loss use_static_assigner reg_max classification_loss_weight "
            "iou_loss_weight dfl_loss_weight use_batched_assignment check_layout "
            "assign_nearest class_weights"
        ),
        ":RepeatFactorSampler": (
            "dataset precomputed_factors_file oversample_threshold oversample_aggressiveness "
            "num_samples generator mode max_repeat shuffle seed num_replicas rank min_samples"
        ),
        ":CheckedYoloDataset": (
            "data_dir images_dir labels_dir classes class_ids_to_ignore ignore_invalid_labels "
            "show_all_warnings ignore_empty_annotations data_yaml split cache_images image_bits "
            "kwargs"
        ),
        ":CheckedYoloDataset.from_data_yaml": "path split kwargs",
        ":CheckedDetectionCollateFN": "target_format channels_last",
        ":SamplerEpochCallback": "sampler",
        ":CheckedEarlyStop": (
            "phase monitor mode min_delta patience check_finite threshold verbose strict"
        ),
        ":detection_metric": "num_classes options",
        ":load_image": "path image_bits",
        ":checked_yolo_train": "dataset_params dataloader_params",
        ":checked_yolo_val": "dataset_params dataloader_params",
        ":balanced_roboflow_train": "dataset_params dataloader_params",
        ":PiecewiseLinearLRScheduler": "lr_knots lr_values kwargs",
        ".balance.factors:MODES": "image instance irfs",
    },
    "detectron2": {
        ":SerializedList": "records path allow_pickle",
        ":SerializedList.open": "path allow_pickle",
        ":load_coco": "json_file image_root dataset_name extra_annotation_keys skip_bad",
        ":open_dataset": "name filter_empty min_keypoints",
        ":wrap_dataset": "name",
        ":check_config": "cfg",
        ":PlainIndexSampler": "sampler",
        ":PiecewiseLinearParamScheduler": "knots values num_updates",
        ".datasets.datasets_file:_KEYS": (
            "json_file image_root format extra_annotation_keys skip_bad metadata wraps mix "
            "source_field batch_by_source"
        ),
    },
    "lightgbm": {
        ":ChunkedObjective": (
            "function chunk_rows threads device probabilities by_group assume_row_wise link "
            "refit_leaves"
        ),
        ":ChunkedObjective.from_fobj": "fobj options",
        ":ChunkedObjective.from_loss": "loss hessian options",
        ":objective": "name options",
        ":preflight": "params train_set",
        ".losses:Focal": "gamma alpha hessian",
        ".losses:CrossEntropy": "alpha hessian",
        ".scheduler:piecewise_linear": "knots values",
        ".inputs.parameters:OWN_KEYS": (
            "objective_params preflight_ignore max_categories calibrate feval"
        ),
        ".runner.columns:TABLE_KEYS": "delimiter decimal_point encoding quote id_column",
    },
    "nemo": {
        ".parser:_OWN_KEYS": (
            "type weight tags input_cfg tokenizer prompt_format bins strict max_tps max_tpt "
            "max_drop_share skip_bad verify_audio report_dir"
        ),
        ".buckets.section:PLAN_KEYS": "bucket_duration_bins bucket_batch_size measured_for_bytes",
        ".buckets.section:ROW_KEYS": "skip_bad verify_audio max_drop_share report_dir",
        ".buckets.plans:Planner": (
            "buckets method sub_buckets audio_weight outlier_deviations min_duration max_duration "
            "perturb_speed"
        ),
        ".buckets.plans:METHODS": "least-padding equal-occupancy",
        ".buckets.costs:CostModel": "quadratic_duration token_seconds joint_weight",
        ".resolvers:_CORPUS_KEYS": "prompt_format text_field lang_field",
        ".scheduler:PiecewiseLinearScheduler.Params": "knots values last_epoch",
    },
}
