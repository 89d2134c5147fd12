"""Models run by transformers, on any torch device."""
