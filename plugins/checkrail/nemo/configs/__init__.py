"""Training configs as files: reading one, foreseeing its run, and moving it to the filter."""
