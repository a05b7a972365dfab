"""Run the app on loopback for a benchmark."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

_WARMUP_SECONDS = 10


@contextmanager
def run_app(python_arguments=("-m", "softbio", "app")):
    """Yield the app's address and process, once it has loaded its models."""
    command = [sys.executable, *python_arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1].rstrip("/")
            time.sleep(_WARMUP_SECONDS)
            yield address, psutil.Process(process.pid)
        finally:
            process.terminate()
