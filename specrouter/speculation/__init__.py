"""The multi-level step, its drafters, and the driver that batches steps."""
