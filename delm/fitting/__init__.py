"""What every fit shares: its recipe, the first pass, held-out rows and the forecast."""
