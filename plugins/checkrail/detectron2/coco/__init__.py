"""Reading, checking and packing COCO files."""
