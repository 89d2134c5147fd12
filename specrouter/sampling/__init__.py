"""Turns logits into tokens: settings, noise, grammars and acceptance rules."""
