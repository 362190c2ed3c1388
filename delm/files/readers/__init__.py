"""Readers of users' files. Each streams `Piece`s, and `detect.py` tells which to use."""
