"""How does the process end?"""
