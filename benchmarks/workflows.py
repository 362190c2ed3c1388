"""Whole jobs as users run them: their memory as the data grows, a killed extraction, and serving.

python benchmarks/workflows.py [table] [scene] [extraction] [serving]
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from common import in_fresh_process, local_workers, machine, peak_memory
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit

import delm

DATA = Path(os.environ["DELM_DATA"]).resolve()
SERVE = """
import sys, time, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
row = np.load("row.npz")
feed = {spec.name: row[spec.name] for spec in session.get_inputs()}
times = []
for _ in range(1000):
    started = time.perf_counter()
    (prediction,) = session.run(None, feed)
    times.append(time.perf_counter() - started)
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(prediction[0], 1e6 * np.median(times), int(peak) / 1e3, len(sys.modules))
"""


def bikes(copy=0):
    frame = pd.read_parquet(DATA / "tables/bike.parquet")
    return frame.assign(time=np.arange(len(frame)) + copy * len(frame))


def judged_table(path):
    X, y = delm.open_dataset(path)
    X_train, X_test, y_train, y_test = delm.train_test_split(X, y, order_by="time")
    model = delm.ELMRegressor(200, random_state=0, verbose=False)
    search = GridSearchCV(model, {"n_hidden": [50, 200]}, cv=TimeSeriesSplit(2))
    model = search.fit(X_train, y_train).best_estimator_
    metrics = model.evaluate(X_test, y_test)
    first = model.feature_importance(X_test, y_test).idxmax()
    model.to_onnx(f"{path}.onnx")
    peak = peak_memory() / 1e6
    return f"{len(X):,} rows: R² {metrics['r2']:.2f}, by {first!r} most; peak {peak:.0f} MB"


def table():
    for n_copies in (1, 90, 360):
        rows = dd.from_map(bikes, range(n_copies))
        delm.write_dataset(f"bikes-{n_copies}", rows.drop(columns="target"), rows.target)
        print(in_fresh_process(judged_table, f"bikes-{n_copies}"), flush=True)


def mapped_scene(path):
    with local_workers() as client, warnings.catch_warnings(action="ignore"):
        scene = xr.open_zarr(path, consolidated=False)
        model = delm.ELMClassifier(300, random_state=0).fit(scene.image, scene.label)
        model.predict(scene.image).to_zarr(f"{path}-map", consolidated=False)
        worker = max(client.run(peak_memory).values())
    driver = peak_memory() / 1e6
    return f"{scene.label.size:,} pixels: driver {driver:.0f} MB, worker {worker / 1e6:.0f} MB"


def scene():
    source = xr.open_zarr(DATA / "landsat/north_carolina.zarr", consolidated=False).drop_encoding()
    for n_copies in (1, 10):
        wide = xr.concat([source] * n_copies, "x").drop_vars("x").chunk(x=256, y=256)
        wide.to_zarr(f"scene-{n_copies}", consolidated=False)
        print(in_fresh_process(mapped_scene, f"scene-{n_copies}"), flush=True)


def extraction():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.random((1_200_000, 4)).round(4), columns=list("abcd"))
    rows["id"] = rng.permutation(len(rows))
    rows[:1_000_000].to_parquet("first.parquet"), rows[1_000_000:].to_csv("second.csv", index=False)
    model = delm.RandomFeatures(100).fit(rows[list("abcd")][:10_000])
    model.save("model")
    command = [
        sys.executable,
        "-m",
        "delm",
        "transform",
        "model",
        "-o",
        "out.parquet",
        "--keep",
        "id",
        "--dtype",
        "float16",
    ]
    with subprocess.Popen([*command, "first.parquet", "--checkpoint", "progress"]) as killed:
        while len(parts := list(Path().glob("out.parquet.*/part-*"))) < 2:
            time.sleep(0.01)
        killed.kill()
    subprocess.check_call([*command, "first.parquet", "--checkpoint", "progress"])
    subprocess.check_call([*command, "second.csv", "--append"])
    joined = rows.merge(pd.read_parquet("out.parquet"), on="id", validate="1:1")
    some = joined[::97]
    error = np.abs(some[model.get_feature_names_out()].to_numpy() - model.transform(some)).max()
    print(f"Killed after {len(parts)} parts; {len(joined):,} rows joined, at most {error:.0e} off")


def serving():
    """SERVING_PYTHON may name an interpreter that has onnxruntime and no delm."""
    frame = pd.read_parquet(DATA / "tables/king_county.parquet")
    X = frame.drop(columns="target")
    model = delm.ELMRegressor(random_state=0).fit(X, frame.target)
    model.to_onnx("model.onnx")
    np.savez(
        "row.npz",
        **{
            name: X[[name]][:1].to_numpy(float if X[name].dtype.kind in "biuf" else str)
            for name in X
        },
    )
    python = os.environ.get("SERVING_PYTHON", sys.executable)
    prediction, latency, peak, n_modules = map(
        float, subprocess.check_output([python, "-c", SERVE]).split()
    )
    print(
        f"One row of king_county: {prediction:.2f} against {model.predict(X[:1])[0]:.2f}, in "
        f"{latency:.0f} µs, with {peak:.0f} MB and {n_modules:.0f} modules"
    )


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ["table", "scene", "extraction", "serving"]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            globals()[name]()
