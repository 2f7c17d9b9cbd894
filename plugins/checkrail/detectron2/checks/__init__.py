"""Compare a config with its datasets and their images."""
