"""A file for each part of a layer: how it is built and run, and the kernels that only it uses."""
