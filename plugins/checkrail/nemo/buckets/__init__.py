"""Which bucket a row falls in, and how to choose bins and batch sizes."""
