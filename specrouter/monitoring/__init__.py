"""Metrics, SLO zones, drift and rollout: watching an engine, and steering it."""
