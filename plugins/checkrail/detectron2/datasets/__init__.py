"""What a dataset's name stands for, and the store of its records."""
