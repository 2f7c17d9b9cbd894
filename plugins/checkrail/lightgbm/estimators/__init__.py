"""What `Classifier` and `Regressor` add to LightGBM's scikit-learn estimators."""
