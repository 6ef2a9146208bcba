"""asyncio: loops, callbacks, tasks and timers."""
