"""What all rooms agree on about boxes: the layouts of their columns, and limits on numbers."""
