"""`lock-order`: locks that threads take in opposite orders."""
