"""The codes of the detectron2 plugin's findings."""
