"""Statistics and maps of each column of a table, in which NaN stands for a missing value."""
