"""Llama-shaped models on the CPU, in C++."""
