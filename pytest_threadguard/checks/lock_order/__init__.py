"""`lock-order` finds locks that threads take in opposite orders."""
