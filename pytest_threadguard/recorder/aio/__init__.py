"""asyncio: its loops, tasks, callbacks and timers."""
