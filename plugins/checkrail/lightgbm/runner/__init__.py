"""The command line's evaluation: reading configs and tables, training and predicting."""
