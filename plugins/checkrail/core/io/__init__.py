"""Reading and writing files, JSON and YAML."""
