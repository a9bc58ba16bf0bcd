"""How frames and requests reach the master."""
