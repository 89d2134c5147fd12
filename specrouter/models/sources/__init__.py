"""Where a model comes from. Each file format has a source."""
