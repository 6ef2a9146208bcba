"""Happens-before race detection, behind `threadguard.watch`."""
