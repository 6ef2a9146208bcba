"""The time and memory of `threadguard show` on large reports, and the size of the HTML page. Needs POSIX."""

import json
import os
import subprocess
import sys

from common import GUARDED, run_pytest, suite

LEAK = """
import threading, pytest

def start():
    threading.Thread(target=threading.Event().wait, daemon=True).start()

@pytest.fixture
def client():
    start()

def test_it(client):
    pass
"""


def write_report(path, sample, findings, causes, tests):
    """Copies of one real finding, spread evenly over the tests. Streamed, since a child inherits our peak memory."""
    ids = [f"tests/test_module_{number // 50}.py::test_case_{number}" for number in range(tests)]
    spans = {}
    with path.open("w") as file:
        file.write('{"format": 1, "complete": true, "findings": [')
        for number in range(findings):
            position, origin = number * tests // findings, sample["origin"] | {"line": number % causes + 1}
            test, cause = ids[position], f"thread {sample['target']} at {origin['file']}:{origin['line']}"
            message = sample["message"].replace(sample["test"], test)
            finding = sample | {"test": test, "during": test, "message": message, "origin": origin}
            file.write(("," if number else "") + json.dumps(finding))
            spans.setdefault(cause, {"cause": cause, "first": position, "last": tests - 1})
        outcomes = "".join("F" if number % 997 == 996 else "." for number in range(tests))
        lane = {"process": "", "tests": ids, "outcomes": outcomes, "spans": list(spans.values())}
        file.write(f'], "timeline": [{json.dumps(lane)}]}}')


def show(*arguments):
    """Seconds of CPU time, and megabytes at the peak."""
    child = subprocess.Popen(
        [sys.executable, "-m", "pytest_threadguard", "show", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("threadguard show failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    with suite(LEAK) as folder:
        report, page = folder / "report.json", folder / "page.html"
        run_pytest(folder, [*GUARDED, "--threadguard-grace=0", f"--threadguard-json={report}"])
        [sample] = json.loads(report.read_text())["findings"]
        for findings in (12_500, 25_000, 50_000):
            write_report(report, sample, findings, causes=100, tests=findings)
            seconds, peak = min(show(report) for _ in range(3))
            print(f"show, {findings} findings in {report.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s, {peak:.0f} MB")
        for causes in (10, 1000):
            write_report(report, sample, 1000, causes, tests=50_000)
            show(report, "--html", page)
            print(f"page, 50,000 tests and 1,000 findings of {causes} causes: {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
