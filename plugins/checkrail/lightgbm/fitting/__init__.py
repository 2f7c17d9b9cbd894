"""What `train` and the estimators share: parameters, metrics, initial score, the final model."""
