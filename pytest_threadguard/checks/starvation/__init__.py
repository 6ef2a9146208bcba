"""`no_starvation` finds queue items that are never served, or served late."""
