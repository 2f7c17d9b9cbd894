"""The codes of the NeMo plugin's findings."""
