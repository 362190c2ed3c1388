"""The SSH job runs against a real sshd, and the Kubernetes job suits the operator's schema."""

import getpass
import shutil
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from helpers import table

import delm
from delm.cli import commands

RECIPES = Path(__file__).parent.parent / "cluster"


@pytest.fixture
def ssh_config(tmp_path):
    """The configuration that reaches an sshd on loopback, as the host "here"."""
    if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/bin")):
        pytest.skip("sshd is not installed")
    key = tmp_path / "key"
    subprocess.check_call(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"ListenAddress": f"127.0.0.1:{port}", "AuthorizedKeysFile": f"{key}.pub"}
    options |= {
        "HostKey": key,
        "StrictModes": "no",
        "PasswordAuthentication": "no",
        "PidFile": "none",
    }
    command = [sshd, "-D", "-e", "-f", "/dev/null", *(f"-o{k}={v}" for k, v in options.items())]
    (tmp_path / "hosts").write_text(f"[127.0.0.1]:{port} {key.with_suffix('.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"Host here\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {key}\nUserKnownHostsFile {tmp_path}/hosts\n"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if "listening" not in (said := server.stderr.readline()):
                pytest.skip(f"sshd cannot start here: {said}")
            yield tmp_path / "config"
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_job_over_ssh(ssh_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    delm.write_dataset("rows", *table(300)[:2])
    assert CliRunner().invoke(commands, "certificates tls").exit_code == 0
    flags = f"--ssh here here --ssh-config {ssh_config} --listen 127.0.0.1 --tls tls --hidden 4"
    job = [sys.executable, RECIPES / "train.py", "rows", "model", "--test", "rows", *flags.split()]
    output = subprocess.check_output(job, text=True)
    assert f"Test accuracy: {delm.load('model').score(*table(300)[:2]):.2%}" in output


def closed(schema):
    """Kubernetes drops a field that it does not know. This schema refuses one."""
    if not isinstance(schema, dict):
        return schema
    schema = {name: closed(value) for name, value in schema.items()}
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def test_the_kubernetes_job():
    job = yaml.safe_load((RECIPES / "kubernetes.yaml").read_text())
    pod, workers = job["spec"]["job"]["spec"], job["spec"]["cluster"]["spec"]["worker"]
    assert pod["restartPolicy"] == "Never"  # the operator ends a job only when its pod has failed
    _, name, *arguments = pod["containers"][0]["args"]
    parsed = commands.get_command(None, name).make_context(name, arguments).params
    assert parsed["wait_for"] == workers["replicas"]

    jsonschema = pytest.importorskip("jsonschema")
    try:
        files = metadata.files("dask-kubernetes")
    except metadata.PackageNotFoundError:
        pytest.skip("dask-kubernetes is not installed")
    (crd,) = (file for file in files if file.match("crds/daskjob.yaml"))
    (version,) = yaml.load(crd.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    jsonschema.Draft4Validator(schema).validate(job["spec"])
    assert job["apiVersion"] == f"kubernetes.dask.org/{version['name']}"
