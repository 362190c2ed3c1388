"""Users' own files: reading them into datasets, and writing predictions."""
