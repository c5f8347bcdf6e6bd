"""The operations that a step can commit."""
