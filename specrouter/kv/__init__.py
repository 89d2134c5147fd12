"""KV pages, the prefix cache, and each request's state across models."""
