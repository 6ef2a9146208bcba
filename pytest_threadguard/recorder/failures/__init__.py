"""Take a note when background work fails. The judge later decides whether the error was lost."""
