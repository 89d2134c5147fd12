"""Measuring a pool: before it starts, while it runs, and on a file of prompts."""
