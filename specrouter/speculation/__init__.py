"""The multi-level step, with its sampling, acceptance rules and lookups."""
