"""no_starvation and no_loop_blocking."""
