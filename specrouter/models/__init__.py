"""Pools of models: where each comes from, what it is, and what is asked of whatever runs it."""
