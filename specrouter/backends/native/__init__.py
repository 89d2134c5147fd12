"""Llama, Mistral and Qwen models on the CPU, in C++."""
