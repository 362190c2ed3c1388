"""Checkpoints, failures and preflight checks."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import LocalCluster
from helpers import in_zarr, table
from sklearn.base import clone

import delm
from delm.cli import commands
from delm.cli.options import local_cluster
from delm.engine import plan, tasks
from delm.storage import checkpoints, datasets

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROOT = Path(__file__).parents[2]
X, LABELS, Y = table(3000)


class Stop(BaseException):
    pass


@pytest.fixture
def folds(monkeypatch, many_tasks, tmp_path):
    """Counts the tasks, and stops the one numbered `stop_at`. Passes are cut into stages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "_SAVED_STAGE_FLOPS", 2e6)
    monkeypatch.setattr(plan, "_STAGE_FLOPS_PER_STATE_BYTE", 0)
    monkeypatch.setattr(plan, "_SEGMENT_FLOPS", 2e6)
    fold = tasks.accumulate_rows

    class Folds(list):
        stop_at = None

    made = Folds()

    def counting(*arguments):
        made.append(None)
        if len(made) == made.stop_at:
            raise Stop
        return fold(*arguments)

    monkeypatch.setattr(tasks, "accumulate_rows", counting)
    with delm.config(threads=2):
        yield made


@pytest.mark.parametrize(
    "model",
    [
        delm.ELMClassifier(150),
        delm.HELMClassifier((40, 90), whiten=True),
        delm.MLMOELMClassifier((9, 70), max_iter=2, reconstruction_weight=1e-3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_stopped_fit_resumes_and_ends_the_same(folds, model):
    model = clone(model).set_params(checkpoint="whole", random_state=0)
    expected = clone(model).fit(X, LABELS)
    n_tasks = len(folds)
    for share in (0.3, 0.6, 0.93):
        model.set_params(checkpoint=f"at {share}")
        folds.clear()
        folds.stop_at = int(share * n_tasks)
        with pytest.raises(Stop):
            model.fit(X, LABELS)
        folds.clear()
        folds.stop_at = None
        with delm.config(threads=3):  # the plan is the first run's
            model.fit(X, LABELS)
        np.testing.assert_array_equal(model.output_weights_, expected.output_weights_)
        assert getattr(model, "history_", None) == getattr(expected, "history_", None)
    assert len(folds) < 0.7 * n_tasks


def test_a_checkpoint_keeps_the_seed_and_refuses_other_work(folds):
    model = delm.ELMClassifier(20, checkpoint="progress")
    np.testing.assert_array_equal(
        model.fit(X, LABELS).output_weights_, clone(model).fit(X, LABELS).output_weights_
    )
    swapped = np.r_[1, 0, 2:3000]
    for other, rows, message in [
        (model, (X[swapped], LABELS[swapped]), "its data was"),
        (model, (X, np.r_[LABELS[:-1], 9]), "its data was"),
        (model, (X, LABELS, np.full(3000, 2)), "its data was"),
        (clone(model).set_params(n_hidden=21), (X, LABELS), "n_hidden was 20, and is now 21"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.fit(*rows)
    entry = Path("progress/layer-0.npz")
    entry.write_bytes(entry.read_bytes()[:-30])
    with pytest.raises(ValueError, match="is damaged"):
        model.fit(X, LABELS)
    with pytest.raises(FileExistsError, match="not a delm checkpoint"):
        model.set_params(checkpoint=".").fit(X, LABELS)


def test_extraction_resumes_at_the_unwritten_chunks(folds, monkeypatch):
    monkeypatch.setattr("delm.data.zarr_arrays.READ_BYTES", 8000)
    lazy, model = da.from_array(X, 100), delm.RandomFeatures(10, random_state=0).fit(X)
    write, starts = datasets.Write.accumulate, []

    def stopping(self, state, block):
        if len(starts) == 20 and not Path("stopped").exists():
            Path("stopped").touch()
            raise Stop
        starts.append(block.start)
        write(self, state, block)

    monkeypatch.setattr(datasets.Write, "accumulate", stopping)
    with pytest.raises(Stop):
        delm.write_array("out", model.transform(lazy), checkpoint="progress")
    assert not Path("out").exists()
    for other in (model.transform(lazy + 1), delm.RandomFeatures(10).fit(X).transform(lazy)):
        with pytest.raises(ValueError, match="of other work"):
            delm.write_array("out", other, checkpoint="progress")
    delm.write_array("out", model.transform(lazy), checkpoint="progress")
    assert sorted(starts) == list(range(0, 3000, 100))
    np.testing.assert_array_equal(delm.open_dataset("out")[0], model.transform(lazy))


def test_predictions_begun_by_an_earlier_release_are_computed_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lazy, model = da.from_array(X, 100), delm.ELMClassifier(10).fit(X, LABELS)

    def stop(*arguments):
        raise Stop

    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoints, "FORMAT_VERSION", 2)
        earlier.setattr(datasets, "tokenize", lambda function: "another token")
        earlier.setattr(datasets.Write, "accumulate", stop)
        with pytest.raises(Stop):
            delm.write_array("out", model.predict_proba(lazy), checkpoint="progress")
    delm.write_array("out", model.predict_proba(lazy), checkpoint="progress")
    np.testing.assert_allclose(delm.open_dataset("out")[0], model.predict_proba(X))
    with pytest.raises(ValueError, match="of other work"):
        delm.write_array("other", model.decision_function(lazy), checkpoint="progress")


def test_a_checkpoint_in_s3_holds_no_credential(folds, s3):
    model = delm.ELMClassifier(150, checkpoint="s3://bucket/progress")
    with delm.config(storage_options=s3.storage_options):
        model.fit(X, LABELS).save("model")
        np.testing.assert_array_equal(
            clone(model).fit(X, LABELS).output_weights_, model.output_weights_
        )
    stored = [*s3.cat(s3.find("bucket")).values(), Path("model/zarr.json").read_bytes()]
    assert len(stored) > 3
    assert not any(b"dummy-secret" in content or b"s3://" in content for content in stored)


def test_messages_hide_what_a_url_holds():
    output = CliRunner().invoke(commands, "info memory://me:hush@host/a?signature=hush").stderr
    assert "does not exist" in output
    assert "hush" not in output


def test_sigterm_saves_the_last_step(tmp_path):
    code = (
        "import delm, helpers, delm.storage.checkpoints as c; c._LEAST_SECONDS = 1e9\n"
        "def offer(self, *entry, offer=c.Checkpoint.offer):\n"
        "    offer(self, *entry); print(flush=True)\n"
        "c.Checkpoint.offer = offer\n"
        "delm.MLMOELMClassifier(200, max_iter=10**6, tol=0, early_stopping=False, "
        f"checkpoint={str(tmp_path)!r}).fit(*helpers.table(3000)[:2])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT / "tests", stdout=subprocess.PIPE
    ) as job:
        for _ in range(15):
            job.stdout.readline()
        assert not (tmp_path / "progress-0.npz").exists()
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert checkpoints.Checkpoint(tmp_path).load("progress-0")["n_rounds"] >= 1


def test_a_full_disk_leaves_the_checkpoint_usable(folds, monkeypatch):
    model, save = delm.ELMClassifier(150, checkpoint="progress", random_state=0), np.savez

    def filling(file, **arrays):
        if list(Path("progress").glob("pass*.npz")):
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, **arrays)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(np, "savez", filling)
        model.fit(X, LABELS)
    expected = clone(model).set_params(checkpoint="other").fit(X, LABELS)
    np.testing.assert_array_equal(model.fit(X, LABELS).output_weights_, expected.output_weights_)


def test_a_task_that_keeps_failing_names_its_rows():
    def failing(how):
        def read(block, block_id):
            return how() if block_id[0] == 2 else block

        return da.from_array(X, (1000, 6)).map_blocks(read, meta=X[:0])

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), local_cluster(1, 1):
        with pytest.raises(ZeroDivisionError, match="rows 0 to 2999"):
            delm.RandomFeatures().fit(failing(lambda: 1 / 0))
        with pytest.raises(ChildProcessError, match="rows 0 to 2999 died"):
            delm.RandomFeatures().fit(failing(lambda: os._exit(1)))


def test_workers_are_checked_before_any_work(client, tmp_path, monkeypatch):
    stored = in_zarr(tmp_path / "X", X, (100, 6))
    shutil.rmtree(tmp_path / "X")  # which zarr would read as zeros
    for rows in (stored, da.from_zarr(stored) + 1):
        with pytest.raises(FileNotFoundError, match="Not every worker can read X"):
            delm.ELMClassifier().fit(rows, LABELS)
    with pytest.raises(FileNotFoundError, match="Not every worker can read the rows"):
        delm.RandomFeatures(3).fit(X).transform(stored).compute()
    monkeypatch.setattr(delm, "__version__", "99")
    with pytest.raises(ImportError, match="this process has delm 99"):
        delm.ELMClassifier().fit(X, LABELS)


@pytest.mark.parametrize(
    "family", ["elm", "ml-elm", "h-elm", "mlmo-elm", "stacked-elm-ae", "mo-elmae"]
)
@pytest.mark.slow
def test_a_dry_run_forecasts_the_passes(tmp_path, passes, family):
    delm.write_dataset(tmp_path / "data", X, LABELS)
    line = f"fit {tmp_path}/data -o {tmp_path}/model --model {family}"
    line += " --set max_iter=1 --set start=random" * ("mo-" in family)
    passes.clear()
    forecast = json.loads(CliRunner().invoke(commands, line + " --dry-run --json").stdout)
    assert "Estimated time" in CliRunner().invoke(commands, line + " --dry-run").stdout
    assert not passes
    assert CliRunner().invoke(commands, line).exit_code == 0
    # Real-valued columns cannot be combined, which a forecast from the shapes does not know.
    n_passes = sum(s["passes"] for s in forecast["stages"] if "Interaction" not in s["stage"])
    assert n_passes == pytest.approx(sum(n == 3000 for _, n in passes), rel=0.25)


def test_tls_admits_only_those_with_the_certificate(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "cluster")
    import deploy

    for name in ("ours", "theirs"):
        assert CliRunner().invoke(commands, f"certificates {tmp_path}/{name}").exit_code == 0
    delm.write_dataset(tmp_path / "data", X, LABELS)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    security = deploy.security(tmp_path / "ours")
    with LocalCluster(n_workers=1, protocol="tls", security=security, **options) as cluster:
        line = f"fit {tmp_path}/data -o {tmp_path}/m --hidden 9"
        line += f" --scheduler {cluster.scheduler_address}"
        with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
            assert CliRunner().invoke(commands, f"{line} --tls {tmp_path}/theirs").exit_code == 1
        assert CliRunner().invoke(commands, f"{line} --tls {tmp_path}/ours").exit_code == 0


@pytest.mark.slow
def test_chaos():
    command = [sys.executable, ROOT / "benchmarks/chaos.py", "--kills", "4"]
    assert "bit for bit" in subprocess.check_output(command, text=True)
