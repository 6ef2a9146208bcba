"""`no_loop_blocking` finds callbacks that hold an event loop."""
