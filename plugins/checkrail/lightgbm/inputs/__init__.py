"""What LightGBM is given: parameters, Datasets, frames, labels and the text of cells."""
