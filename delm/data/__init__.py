"""From what users pass (arrays, frames, sequences) to a dataset of checked rows."""
