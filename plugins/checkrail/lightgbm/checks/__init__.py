"""The preflight, and its rules for CUDA."""
