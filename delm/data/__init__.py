"""Convert what users pass (arrays, data frames, sequences) into datasets of checked rows."""
