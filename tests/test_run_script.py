"""``./run`` selects an interpreter and builds .venv. The interpreters and pip are mocks."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="./run needs bash")

# Reports VERSION to `-c` programs. `-m venv --clear DIRECTORY` creates an environment whose pip
# logs its arguments, and whose commands print VERSION.
MOCK_PYTHON = """#!/bin/sh
if [ "$1" = -c ]; then
  exec {python} -ISc 'import sys
sys.version_info, sys.executable = ({major}, {minor}), sys.argv[1]
exec(sys.argv[2])' "$0" "$2"
fi
[ "$1 $2 $3" = "-m venv --clear" ] || exit 2
rm -rf "$4" && mkdir -p "$4/bin" && cd "$4/bin" && ln -s "$0" python
printf '#!/bin/sh\\necho "$@" >>"$0.log"\\n' >pip
printf '#!/bin/sh\\necho {major}.{minor}\\n' | tee softbio >pytest
chmod +x pip softbio pytest
"""

# Like pyenv's shim: PYENV_VERSION, else ./.python-version, else the global version, which is 3.15.
MOCK_PYENV_SHIM = """#!/bin/sh
version=${PYENV_VERSION:-$(cat .python-version 2>/dev/null || echo 3.15)}
exec "$(dirname "$0")/../versions/python$version" "$@"
"""
UTILITIES = "bash cat chmod dirname grep ln mkdir rm sort tee touch tr"


def write_executable(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


def install_python(path, version):
    major, minor = version.split(".")
    script = MOCK_PYTHON.format(python=shlex.quote(sys.executable), major=major, minor=minor)
    return write_executable(path, script)


@pytest.fixture
def bin_directory(tmp_path):
    """The only directory on PATH. It has no Python."""
    (directory := tmp_path / "bin").mkdir()
    for name in UTILITIES.split():
        (directory / name).symlink_to(shutil.which(name))
    return directory


@pytest.fixture
def checkout(tmp_path):
    (directory := tmp_path / "check out").mkdir()
    shutil.copy(ROOT / "run", directory)
    (directory / ".python-version").write_text("3.14\n")
    for name in ("pyproject.toml", "requirements.txt"):
        (directory / name).touch()
        os.utime(directory / name, (0, 0))
    return directory


@pytest.fixture
def run_script(checkout, bin_directory):
    def run_command(command, *arguments, **environment):
        environment["PATH"] = str(bin_directory)
        return subprocess.run(
            ["./run", command, *arguments],
            cwd=checkout,
            env=environment,
            capture_output=True,
            text=True,
        )

    return run_command


def test_pinned_version_is_preferred_and_installed_once(run_script, bin_directory, checkout):
    install_python(bin_directory / "python3", "3.15")
    install_python(bin_directory / "python3.14", "3.14")
    assert [run_script(command).stdout for command in ("test", "app", "test")] == ["3.14\n"] * 3
    pip_log = (checkout / ".venv/bin/pip.log").read_text()
    assert pip_log == f"install --editable {checkout}[test]\n"


@pytest.mark.parametrize("other_version", ["3.11", "3.15"])
def test_venv_of_another_version_is_rebuilt(run_script, bin_directory, checkout, other_version):
    other_python = install_python(bin_directory / "python3", other_version)
    subprocess.run([other_python, "-m", "venv", "--clear", checkout / ".venv"], check=True)
    (checkout / ".venv/installed").touch()
    install_python(bin_directory / "python3.14", "3.14")
    assert run_script("app").stdout == "3.14\n"
    assert (checkout / ".venv/bin/pip.log").exists()


def test_ray_option_installs_its_extra(run_script, bin_directory, checkout):
    install_python(bin_directory / "python3.14", "3.14")
    run_script("predict", "photos")
    run_script("predict", "photos", "--ray", "auto")
    pip_log = (checkout / ".venv/bin/pip.log").read_text()
    assert pip_log == f"install --editable {checkout}\ninstall --editable {checkout}[ray]\n"


def test_venv_without_pip_is_rebuilt(run_script, bin_directory, checkout):
    install_python(bin_directory / "python3.14", "3.14")
    run_script("app")
    (checkout / ".venv/bin/pip").unlink()
    assert run_script("test").stdout == "3.14\n"


@pytest.mark.parametrize("executable_name", ["python3", "python3.15"])
def test_later_version_runs_all_but_onnxruntime(run_script, bin_directory, executable_name):
    install_python(bin_directory / "python3", "3.11")
    install_python(bin_directory / executable_name, "3.15")
    assert run_script("train").stdout == "3.15\n"
    for command in ("test", "lint", "export"):
        result = run_script(command)
        assert result.returncode == 1
        (error,) = result.stderr.splitlines()
        assert f"./run {command} needs Python 3.14" in error
    result = run_script("app")
    assert (result.stdout, result.stderr) == ("3.15\n", "")


@pytest.mark.parametrize("versions", [["3.14", "3.15"], ["3.15"]])
def test_pyenv_with_and_without_pinned_version(run_script, bin_directory, tmp_path, versions):
    write_executable(bin_directory / "python3", MOCK_PYENV_SHIM)
    for version in versions:
        install_python(tmp_path / "versions" / f"python{version}", version)
    assert run_script("app").stdout == f"{versions[0]}\n"


def test_python_variable_selects_interpreter(run_script, bin_directory, tmp_path):
    install_python(bin_directory / "python3.14", "3.14")
    assert run_script("app").stdout == "3.14\n"
    python = install_python(tmp_path / "custom python", "3.15")
    assert run_script("app", PYTHON=str(python)).stdout == "3.15\n"


def test_older_version_is_rejected(run_script, bin_directory, checkout):
    install_python(bin_directory / "python3", "3.13")
    result = run_script("app")
    assert result.returncode == 1
    (error,) = result.stderr.splitlines()
    assert "needs Python 3.14 or later" in error
    assert not (checkout / ".venv").exists()
