"""The commands that read a whole training config: check, estimate and adopt."""
