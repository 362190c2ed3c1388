"""Infer the types of a table's columns, parse their values, and encode them as numbers."""
