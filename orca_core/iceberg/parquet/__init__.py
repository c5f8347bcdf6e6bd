"""Reading and writing the data files of a table."""
