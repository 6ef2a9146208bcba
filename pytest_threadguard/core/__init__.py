"""Whose a resource is, how long it may linger, and how much that matters."""
