"""Read-only views of tables, outside any step: rows, descriptions and differences."""
