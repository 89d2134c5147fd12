"""The GPU's path. Without a GPU it runs on the CPU, with the kernel in Triton's interpreter."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
