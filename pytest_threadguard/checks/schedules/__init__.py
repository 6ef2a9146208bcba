"""The controlled scheduler behind `explore_schedules`."""
