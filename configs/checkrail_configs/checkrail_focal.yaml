# Multiclass focal loss in LightGBM.
#
#   checkrail lightgbm train $(checkrail configs checkrail_focal) data=train.csv num_class=10
#
# The label is the first column, or the one that label_column names. Add valid=valid.csv for
# metrics and early stopping. Every other key is a LightGBM parameter.

data: train.csv
num_class: 10
output_model: model.txt

objective: focal
objective_params:
  gamma: 2

num_iterations: 100
learning_rate:
  name: PiecewiseLinear
  knots: [0, 100]  # boosting rounds
  values: [0.2, 0.05]  # rates
metric: [multi_logloss, multi_error]
metric_freq: 10
