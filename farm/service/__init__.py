"""The master's loop and its requests: the core's actions become commits and messages."""
