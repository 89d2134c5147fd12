"""Our own forward pass for NVIDIA GPUs, in which a row's bits never depend on its batch."""
