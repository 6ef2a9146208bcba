"""Handles that are left open."""
