"""Whatever proposes tokens. `drafter.py` is the interface, and `roster.py` lists the kinds."""
