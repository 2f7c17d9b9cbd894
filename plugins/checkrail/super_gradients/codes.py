"""The codes of the SuperGradients plugin's findings."""
