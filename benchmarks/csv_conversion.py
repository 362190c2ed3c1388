"""Converting a large CSV, against pyarrow's own streaming read of it.

python benchmarks/csv_conversion.py [GIGABYTES]
"""

import sys
import tempfile

import numpy as np
import pandas as pd
import pyarrow.csv
from common import in_fresh_process, machine, peak_memory, seconds

import delm


def write_csv(path, n_bytes):
    """Twelve measurements, three counts, two text columns, a few gaps and a label."""
    rng, n_rows = np.random.default_rng(0), 500_000
    frame = pd.DataFrame(rng.normal(0, 100, (n_rows, 12)).round(4)).add_prefix("x")
    frame[["a", "b", "c"]] = rng.integers(0, 100_000, (n_rows, 3))
    frame.loc[rng.random(n_rows) < 0.01, "x0"] = np.nan
    frame["town"] = rng.choice([f"town {i}" for i in range(200)], n_rows)
    frame["colour"] = rng.choice(["red", "green", "blue"], n_rows)
    frame["label"] = rng.choice(["yes", "no"], n_rows)
    header, _, rows = frame.to_csv(index=False).encode().partition(b"\n")
    with open(path, "wb") as file:
        file.write(header + b"\n")
        while file.tell() < n_bytes:
            file.write(rows)


def read(path):
    return seconds(lambda: sum(map(len, pyarrow.csv.open_csv(path))))


def convert(path):
    convert = delm.convert  # which imports what it needs
    took = seconds(lambda: convert(path, f"{path}.zarr", target="label", overwrite=True))
    return took, peak_memory()


def main():
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        write_csv(path := f"{folder}/large.csv", 1e9 * float((sys.argv[1:] or [5])[0]))
        floor = in_fresh_process(read, path)
        took, peak = in_fresh_process(convert, path)
    print(
        f"{took:.1f} s, against {floor:.1f} s to read: {took / floor:.2f}x (target 2x). "
        f"Peak {peak / 1e9:.2f} GB (target 1 GB)."
    )


if __name__ == "__main__":
    main()
