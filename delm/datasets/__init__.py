"""Public benchmark sets.

A loader reads the folder named by `data_home` or the environment variable ``DELM_DATA``, if the
set is there. Otherwise it downloads from the publisher, once, into the user's cache folder.
"""

from delm.datasets._mnist import load_mnist
from delm.datasets._norb import load_norb
from delm.datasets._ocr import load_ocr
from delm.datasets._vowels import load_japanese_vowels

__all__ = ["load_japanese_vowels", "load_mnist", "load_norb", "load_ocr"]
