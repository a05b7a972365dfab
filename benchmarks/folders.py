"""`predict` and an audit of 1,000 and of 10,000 crops: python benchmarks/folders.py [MODEL]"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path


def measure_command(*arguments):
    """Run softbio with ``arguments``, and return its seconds and peak memory in MB."""
    start, command = time.perf_counter(), [sys.executable, "-m", "softbio", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return [f"{time.perf_counter() - start:.0f}", f"{megabytes:,.0f}"]


def measure_batch(count, directory, model):
    example = get_bundled_path("assets") / "audit"
    header, *rows = (example / "labels.csv").read_text().splitlines()
    lines = [header]
    for number in range(count):
        name, *labels, _ = rows[number % len(rows)].split(",")
        shutil.copyfile(example / name, directory / f"{number}.jpg")
        lines.append(",".join([f"{number}.jpg", *labels, str(number)]))
    (directory / "labels.csv").write_text("\n".join(lines))
    predict_cells = measure_command("predict", directory, "-m", model, "--framing", "crop", "--csv")
    audit_cells = measure_command(
        "evaluate",
        model,
        "--data",
        directory / "labels.csv",
        "--report",
        directory / f"{count}.html",
    )
    return [f"{count:,}", *predict_cells, *audit_cells]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rows = [
            measure_batch(count, Path(name), [*sys.argv, "peta-resnet18"][1])
            for count in (1_000, 10_000)
        ]
    print(
        format_markdown_table(
            ["Crops", "`predict`, s", "Peak MB", "`evaluate`, s", "Peak MB"], rows
        )
    )
