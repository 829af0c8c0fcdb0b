"""Statistics and maps of each column of a table, in which NaN stands for a missing value.

They serve `mlfast.preprocessing`, which checks their arguments.
"""
