"""A conversation into a prompt, and an answer into events. It knows no HTTP."""
