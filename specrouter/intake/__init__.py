"""What users ask for, checked and made into the engine's requests."""
