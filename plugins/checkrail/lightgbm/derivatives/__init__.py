"""Evaluating an objective chunk by chunk, on threads or on a torch device."""
