"""The command line: reading configs and tables, training and predicting."""
