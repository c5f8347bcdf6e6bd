"""Arrow data: frame conversion, schema evolution, casts and row comparison."""
