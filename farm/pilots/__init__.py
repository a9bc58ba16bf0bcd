"""Starting and ending pilots: their script, their runtime, and the backends that submit them."""
