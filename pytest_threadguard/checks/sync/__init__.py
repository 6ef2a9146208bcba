"""The instrumented locks, queues and threads that the race and schedule checks share."""
