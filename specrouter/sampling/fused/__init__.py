"""Sampling for a whole pass on a GPU, in a number of launches that does not grow with the batch."""
