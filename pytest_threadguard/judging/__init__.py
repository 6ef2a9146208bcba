"""Is it still there, and does it matter?"""
