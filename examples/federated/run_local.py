"""Run the app on one machine, with a SuperLink and a SuperNode per label file on loopback."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

APP_DIRECTORY = Path(__file__).resolve().parent
HOST = "127.0.0.1"


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return int(server.getsockname()[1])


def wait_for_port(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with socket.socket() as client:
            if client.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    sys.exit(f"Error: the SuperLink exited with status {process.returncode}.")


def kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill ``process`` and its descendants. Flower's app processes would outlive their parent."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


def format_config(values: dict[str, str | int]) -> str:
    """Format ``values`` for Flower's --run-config and --node-config."""
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return " ".join(pairs)


def run_federation(site_paths: list[Path], run_config: dict[str, str | int]) -> None:
    """Run the app to its end, and stop every process that was started for it."""
    with tempfile.TemporaryDirectory() as flower_home, ExitStack() as stack:
        environment = os.environ | {
            "PYTHON": sys.executable,
            "FLWR_HOME": flower_home,
            "TMPDIR": flower_home,
        }

        def start_process(*arguments: str | Path) -> subprocess.Popen[bytes]:
            command = [APP_DIRECTORY / "flower", *arguments]
            process = subprocess.Popen(command, env=environment, start_new_session=True)
            stack.callback(kill_process_tree, process)
            return process

        port = find_free_port()
        address, options = f"{HOST}:{port}", ["--insecure", "--host", HOST, "--port"]
        wait_for_port(port, start_process("flower-superlink", *options, str(port)))
        for path in site_paths:
            node_config = format_config({"labels": str(path), "lock": f"{flower_home}/lock"})
            node_options = ["--superlink", address, "--node-config", node_config]
            start_process("flower-supernode", *node_options, *options, str(find_free_port()))
        Path(flower_home, "config.toml").write_text(
            f'[superlink]\ndefault = "loopback"\n\n'
            f'[superlink.loopback]\naddress = "{address}"\ninsecure = true\n'
        )
        run_options = ["--stream", "--run-config", format_config(run_config)]
        start_process("flwr", "run", APP_DIRECTORY, "loopback", *run_options).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="+", type=Path, help="a label file per site")
    parser.add_argument("--labels", required=True, help="the coordinator's label file")
    parser.add_argument("--out", required=True, help="the model directory to write")
    parser.add_argument("--recipe", help="a shipped recipe or a TOML file")
    parser.add_argument("--rounds", type=int)
    arguments = vars(parser.parse_args())
    run_config = {key: value for key, value in arguments.items() if value is not None}
    site_paths, output_directory = run_config.pop("sites"), Path(run_config["out"])
    if output_directory.exists():
        sys.exit(f"Error: {output_directory} exists. Choose another --out.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_federation(site_paths, run_config | {"sites": len(site_paths)})
    if not output_directory.exists():  # `flwr run` exits with 0 after a failed run too.
        sys.exit("Error: the run failed, and no model was written. Its log is above.")


if __name__ == "__main__":
    main()
