"""Task lines to a checked batch: validation, identity, dependencies and reuse."""
