"""Opt-in checks. Nothing here is imported until a test asks for it."""
