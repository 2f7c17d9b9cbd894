"""Work out a run from its parameters and labels: its objective, link, metrics and leaves."""
