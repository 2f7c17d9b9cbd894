"""Class balance: counting a dataset's classes, and how often to repeat each image."""
