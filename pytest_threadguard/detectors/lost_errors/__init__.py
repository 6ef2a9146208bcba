"""Exceptions of background work that nobody saw."""
