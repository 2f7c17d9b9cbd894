"""What runs inside LightGBM's training loop."""
