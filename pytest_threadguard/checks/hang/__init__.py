"""Time limits, and the explanation of a run that is stuck."""
