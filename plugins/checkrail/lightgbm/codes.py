"""The codes of the LightGBM plugin's findings."""
