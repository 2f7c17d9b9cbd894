"""The codes of findings about configs, tables and the files of a run."""
