"""The interpreter: patching, stacks, clocks, and what we know of other code."""
