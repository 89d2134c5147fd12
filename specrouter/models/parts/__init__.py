"""What layers are made of. Each part has settings and tensors, and perhaps a state."""
