"""`threadguard.watch` finds accesses that no synchronisation orders."""
