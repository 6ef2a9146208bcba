"""What was started, where, and by whom? This is all that runs inside a user's call, and it only takes notes."""
