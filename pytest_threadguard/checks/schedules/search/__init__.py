"""These modules decide which schedule to try next."""
