"""The prefix cache on disk. Start with `pages.py`."""
