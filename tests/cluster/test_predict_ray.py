"""``predict --ray``. One test starts a local cluster; the others run its worker in this process."""

import ipaddress
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pytest
import ray
from filelock import FileLock
from helpers import ROOT, build_command

from softbio.cli import cluster
from softbio.cluster.connection import connect_to_cluster
from softbio.cluster.prediction import PredictionWorker, plan_workers


@pytest.fixture
def options(tmp_path, toy_data, trained_directory):
    """Write ``photos`` with four images and an invalid file, and return predict's arguments."""
    (directory := tmp_path / "photos").mkdir()
    (directory / "0-invalid.png").write_text("no")
    for path in sorted((toy_data / "images").iterdir())[:4]:
        shutil.copy(path, directory)
    return ["predict", "photos", "--model", trained_directory, "--framing", "crop"]


@pytest.fixture
def predicted_names(monkeypatch):
    """Replace the cluster with one worker, and record its files. ``stop.png`` interrupts it."""
    names = []

    def predict_in_process(paths, *settings):
        worker = PredictionWorker(*settings, Path.cwd())
        for path in paths:
            if path.name == "stop.png":
                raise KeyboardInterrupt
            names.append(path.name)
            yield worker(pa.table({"paths": [[os.fsencode(path)]]}))

    monkeypatch.setattr(cluster, "connect_to_cluster", nullcontext)
    monkeypatch.setattr(cluster, "predict_on_cluster", predict_in_process)
    return names


def assert_rows_equal_plain_predict(cli, options, tolerance=0):
    cli(*options, "--out", "expected.csv", "--overwrite")
    actual = pd.read_parquet("parts").sort_values(["file", "person"], ignore_index=True)
    expected = pd.read_csv("expected.csv", dtype=dict(actual.dtypes))
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=tolerance + 1e-9)


@pytest.mark.slow
def test_local_cluster_is_isolated_and_survives_killed_worker(cli, options, toy_data):
    shutil.copytree(toy_data / "images", "photos/more")
    # Ray lowers its workers' priority, which would starve them beside other tests.
    environment = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 0}', "RAY_worker_niceness": "0"}
    command = build_command(*options, "--out", "parts", "--ray", "local")
    with subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("0-invalid.png" in line for line in process.stderr)  # The first task's row.
        children = psutil.Process(process.pid).children(recursive=True)
        commands = {child: " ".join(child.cmdline()) for child in children}
        sockets = [connection for child in children for connection in child.net_connections()]
        (worker,) = (child for child in children if commands[child].startswith("ray::MapWorker"))
        worker.kill()
        assert "Wrote parts" in process.stderr.read()
    assert process.returncode == 1
    assert not any("dashboard.py" in command for command in commands.values())
    hosts = {address.ip for item in sockets for address in (item.laddr, item.raddr) if address}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    # Other batch boundaries can move a probability's last digit.
    assert_rows_equal_plain_predict(cli, options, tolerance=1e-4)


def test_ray_call_after_shutdown_starts_no_cluster(monkeypatch):
    addresses = []
    monkeypatch.setattr(ray, "init", lambda address=None, **_: addresses.append(address))
    with connect_to_cluster("local"):
        pass
    with pytest.raises(ray.exceptions.RaySystemError):
        ray.put(0)
    assert addresses == ["local"]


def test_rerun_predicts_only_missing_and_failed_files(cli, options, predicted_names):
    shutil.copy("photos/00001.png", "photos/stop.png")
    assert not cli(*options, "--out", "parts", "--ray", "auto").ok
    assert len(pd.read_parquet("parts")) == 5
    Path("photos/stop.png").rename("photos/new.png")
    predicted_names.clear()
    assert "Resuming after 4 of 6" in cli(*options, "--out", "parts", "--ray", "auto").err
    assert predicted_names == ["0-invalid.png", "new.png"]
    assert_rows_equal_plain_predict(cli, options, tolerance=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="the file name is not valid UTF-8")
def test_undecodable_file_name_is_predicted_once(cli, options, predicted_names):
    Path("photos/0-invalid.png").unlink()
    Path("photos/00001.png").rename(os.fsdecode(b"photos/\xff.png"))
    assert all(cli(*options, "--out", "parts", "--ray", "auto").ok for _ in range(2))
    assert len(predicted_names) == len(pd.read_parquet("parts")) == 4


def test_age_model_columns_equal_plain_predict(cli, predicted_names, trained_age_directory):
    options = ["predict", ROOT / "assets/portrait.jpg", "-m", trained_age_directory]
    options += ["--framing", "crop"]
    assert cli(*options, "--out", "parts", "--ray", "auto").ok
    assert_rows_equal_plain_predict(cli, options)


def test_changed_settings_require_overwrite(cli, options, predicted_names):
    cli(*options, "--out", "parts", "--ray", "auto")
    paths, options = set(Path("parts").iterdir()), [*options, "--thresholds", "0.5"]
    assert "--thresholds" in cli(*options, "--out", "parts", "--ray", "auto").error
    assert set(Path("parts").iterdir()) == paths
    cli(*options, "--out", "parts", "--ray", "auto", "--overwrite")
    assert_rows_equal_plain_predict(cli, options, tolerance=1e-4)


def test_locked_or_foreign_directory_is_rejected(cli, options, predicted_names):
    with FileLock("parts/.lock"):
        assert "Another process" in cli(*options, "--out", "parts", "--ray", "auto").error
    assert "not a Parquet" in cli(*options, "--out", "photos", "--ray", "auto", "--overwrite").error
    assert len(list(Path("photos").iterdir())) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ray", "auto"], "Set --out to a directory"),
        (["--ray", "auto", "--out", "rows.csv"], "Set --out to a directory"),
        (["--ray", "auto", "--out", "parts", "--overlays", "maps"], "or --overlays"),
        (["--ray", "auto", "--out", "parts", ROOT / "assets/walkers.mp4"], "or a clip"),
        (["--ray", "ray://127.0.0.1:1", "--out", "parts"], "Ray Client"),
    ],
)
def test_unsupported_options_are_rejected(cli, options, arguments, message):
    assert message in cli(*options, *arguments).error


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([{"CPU": 4, "memory": 2**35}, {"CPU": 8, "memory": 2**32}], (5, {"num_cpus": 1})),
        ([{"CPU": 4}, {"CPU": 16, "GPU": 2}], (2, {"num_gpus": 1, "num_cpus": 8})),
    ],
)
def test_workers_follow_gpus_or_else_cpus_and_memory(resources, expected):
    nodes = [{"Alive": True, "Resources": node_resources} for node_resources in resources]
    assert plan_workers([*nodes, {"Alive": False, "Resources": {"GPU": 8}}]) == expected
