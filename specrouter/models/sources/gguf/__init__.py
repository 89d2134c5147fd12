"""llama.cpp's files, with their own numbers."""
