"""Measurements and plans: numbers in, numbers out."""
