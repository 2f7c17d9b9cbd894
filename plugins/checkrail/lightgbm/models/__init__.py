"""A model's text: its link, its record, its categories, and the checks on its file."""
