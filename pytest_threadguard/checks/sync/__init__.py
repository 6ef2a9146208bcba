"""The race, schedule and lock-order checks share these instrumented locks, queues and threads."""
