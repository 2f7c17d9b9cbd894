"""The trainer that is running: its checkpoints, and what its validation is given."""
