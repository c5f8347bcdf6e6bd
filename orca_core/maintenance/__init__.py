"""Table maintenance, and undoing runs."""
