"""Reading YOLO-format data: data.yaml, label files and splits."""
