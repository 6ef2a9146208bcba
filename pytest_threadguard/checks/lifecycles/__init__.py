"""These modules serve must_stop, register and check_lifecycle."""
