"""Loaders of public benchmark datasets.

A loader first looks in the folder named by `data_home` or by the environment variable
``DELM_DATA``. If the dataset is not there, it is downloaded once: into `data_home` if that is
given, and otherwise into the user's cache folder.
"""

from delm.datasets._mnist import load_mnist
from delm.datasets._norb import load_norb
from delm.datasets._ocr import load_ocr
from delm.datasets._vowels import load_japanese_vowels

__all__ = ["load_japanese_vowels", "load_mnist", "load_norb", "load_ocr"]
