"""Qt, through PySide6 or PyQt6."""
