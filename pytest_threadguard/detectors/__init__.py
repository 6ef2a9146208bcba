"""The kinds that need no marker. Detectors say what is alive and describe it."""
