"""What Python programs use: `Master`, its futures, and pickling."""
