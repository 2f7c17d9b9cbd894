"""The file behind `SerializedList`: its format, its codec and where it is written."""
