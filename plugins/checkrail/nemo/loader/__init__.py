"""The filter inside NeMo's data loader, and its report."""
