"""Runs heads beside their target, on its back end."""
