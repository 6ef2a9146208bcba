"""The verdicts and CPU time of `--threadguard-explore` on a project's own suite.

python benchmarks/explore_suite.py PYTHON FOLDER [PYTEST ARGUMENTS...]

PYTHON has the project, its test requirements and some release of this plugin installed. The plugin that runs is
the one in --checkout, which is this one by default, so two versions can be compared in one environment.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

COUNTS = r"(\d+) tests? explored \((\d+) with a finding\), (\d+) inconclusive, (\d+) without a choice"
SAMPLE = "def pytest_collection_modifyitems(items):\n    items[:] = items[::{}]\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--log", type=Path, help="keep pytest's output here")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth test")
    parser.add_argument("python")
    parser.add_argument("folder")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pytest_threadguard").symlink_to(args.checkout.resolve() / "pytest_threadguard")
        path = Path(scratch, "report.json")
        options = ["-q", "-p", "no:cacheprovider", "--threadguard-explore", f"--threadguard-json={path}"]
        Path(scratch, "explore_sample.py").write_text(SAMPLE.format(args.every))
        done = subprocess.run(
            [args.python, "-m", "pytest", "-p", "explore_sample", *options, *args.arguments],
            cwd=args.folder,
            env={**os.environ, "PYTHONPATH": scratch, "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
        )
        if args.log:
            args.log.write_text(done.stdout + done.stderr)
        if not (counts := re.search(COUNTS, done.stdout)):
            sys.exit(f"pytest did not explore:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        report = json.loads(path.read_text())
    explored, _, inconclusive, _ = map(int, counts.groups())
    times = os.times()
    print(f"{counts[0]}: {inconclusive / max(explored + inconclusive, 1):.0%} inconclusive")
    print(f"{times.children_user + times.children_system:.1f} s of CPU")
    for reason, number in Counter(re.sub(r"\d+", "N", each["reason"]) for each in report["unchecked"]).most_common():
        print(f"{number:4} {reason}")
    for finding in report["findings"]:
        if finding["kind"] in ("interleaving", "deadlock"):
            print(finding["message"])


if __name__ == "__main__":
    main()
