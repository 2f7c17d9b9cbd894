"""The file behind `SerializedList`: its format, its codec and the cache."""
