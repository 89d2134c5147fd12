"""What one model has computed for one request. `state.py` is the interface."""
