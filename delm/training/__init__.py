"""One function per method: from a dataset to layers, and a report of how they were found."""
