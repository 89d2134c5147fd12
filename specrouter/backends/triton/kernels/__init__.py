"""Triton kernels, each with the function that launches it.

Tiles, splits and orders of summation follow from a model's shapes, and never from the batch. All
that varies between passes is read from the device, so a graph can hold any of them.
"""
