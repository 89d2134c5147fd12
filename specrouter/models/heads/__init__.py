"""Drafters that read the target's hidden states, with a file for each kind."""
