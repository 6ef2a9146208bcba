"""Child processes and their descendants."""
