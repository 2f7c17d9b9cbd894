"""What the catalogs give for a `checkrail/` name: records, the draws of a mix, and metadata."""
