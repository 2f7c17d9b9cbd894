"""2D bucketing for NeMo that accounts for every utterance. It is used from YAML alone."""
