"""What a table means: its schema, the parsing of its values, and their encoding as numbers."""
