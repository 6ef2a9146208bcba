"""Ownership, grace and policy. Nothing here imports pytest."""
