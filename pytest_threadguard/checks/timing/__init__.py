"""Find the tests that pass only because the machine is fast enough."""
