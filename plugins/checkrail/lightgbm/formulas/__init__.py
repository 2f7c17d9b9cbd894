"""From a loss for one row to a program for its derivatives, and three ways to run that."""
