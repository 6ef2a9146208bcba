"""The opt-in checks. Each folder is a pytest plugin, except for sync/, which they share, like the modules here."""
