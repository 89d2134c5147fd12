"""What runs a model, and the choice among them."""
