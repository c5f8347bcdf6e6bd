"""A year of New York's flights, kept in Iceberg tables with Orca."""
