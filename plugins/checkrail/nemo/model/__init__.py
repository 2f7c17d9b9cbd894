"""Build a NeMo model, and measure its training step and its frames."""
