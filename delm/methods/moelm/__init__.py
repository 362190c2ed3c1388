"""The multi-objective ELM auto-encoder, of which MLMO-ELM is a stack."""
