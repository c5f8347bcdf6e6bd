"""The commit protocol, and the operations that it commits."""
