"""Turns a transformers config into an architecture. Each family has a file."""
