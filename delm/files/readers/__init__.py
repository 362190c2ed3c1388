"""One reader per file format. Each streams `Piece`s of rows, and `detect.py` picks the reader."""
