"""What the Lightning callback does with a model whose config was adopted."""
