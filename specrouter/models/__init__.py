"""Pools of models, and the executors that run them."""
