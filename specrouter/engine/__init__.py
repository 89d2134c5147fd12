"""Requests, their scheduling, and text in and out."""
