"""Instructions for a project's own tests, with the plugin and with `-p no:threadguard`, counted by cachegrind.

python benchmarks/instructions_in_suite.py PYTHON FOLDER [PYTEST ARGUMENTS...]

PYTHON has the project, its test requirements and this plugin installed.
"""

import os
import re
import subprocess
import sys

from instructions import CACHEGRIND


def instructions(python, folder, args):
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [python, "-m", "pytest", "-q", "-o", "addopts=", "-p", "no:cacheprovider", *args]
    for prefix in (), CACHEGRIND:  # The first run caches the bytecode.
        done = subprocess.run([*prefix, *command], cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    return int(re.search(r"I\s+refs:\s+([\d,]+)", done.stderr)[1].replace(",", ""))


def main(python, folder, *args):
    plain, guarded = (instructions(python, folder, [*more, *args]) for more in (["-p", "no:threadguard"], []))
    print(f"plain pytest {plain / 1e9:.3f} G, with the plugin {guarded / 1e9:.3f} G: {guarded / plain:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
