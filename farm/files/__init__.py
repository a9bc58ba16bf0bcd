"""Users' files by content: finding inputs, serving them, and placing outputs."""
