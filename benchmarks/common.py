"""Run pytest on a generated suite, with exactly one plugin loaded."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

PLAIN = []
GUARDED = ["-p", "threadguard"]


def entry_point(package):
    return next(point.name for point in distribution(package).entry_points if point.group == "pytest11")


@contextmanager
def suite(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").write_text("[pytest]\n")
        Path(folder, "test_generated.py").write_text(source)
        yield Path(folder)


def run_pytest(folder, args, prefix=()):
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *args]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done


def trivial_tests(count, arguments=""):
    return "".join(f"def test_{number}({arguments}):\n    pass\n" for number in range(count))
