"""`explore_schedules` runs a test under many schedules."""
