import re
from html.parser import HTMLParser

import pytest
from harness import ASYNCIO, XDIST
from sample_findings import START, finding

from pytest_threadguard.model.findings import Frame, Note, Unchecked
from pytest_threadguard.model.report import Lane, Report, SettingsFile, Span, cause_name
from pytest_threadguard.reports import html_report

HOSTILE = "\"'></dd></svg></title></pre><blink onload=x>&amp;\udc80"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_nothing_is_loaded():
    test = f"t.py::test[{HOSTILE}]"
    found = finding(test, HOSTILE, origin=Frame(HOSTILE, 1, HOSTILE, HOSTILE), notes=(Note(HOSTILE, (HOSTILE,)),))
    lane = Lane(HOSTILE, [test, HOSTILE], "EF", [Span(cause_name(found), 0, 1)])
    report = Report([found] * 2, [Unchecked(test, HOSTILE)], [HOSTILE], False, [lane], settings=SettingsFile(HOSTILE))
    page = Page(html_report.render(report).encode().decode())
    assert page.tags.isdisjoint({"blink", "script", "link", "img"})
    assert not [value for name, value in page.attributes if name in ("src", "href", "onload") and value[0] != "#"]
    assert "<blink onload=x>&amp;" in page.text
    assert "this report is incomplete" in page.text


@pytest.mark.parametrize("depth", [1, 30])
def test_a_thousand_causes_among_fifty_thousand_tests_fit_in_two_megabytes(depth):
    tests = [f"tests/integration/test_module_{n // 50}.py::TestSomething::test_case_{n}[param]" for n in range(50_000)]
    frames = [Frame("src/package/module.py", line, "function", "x" * 4 * depth) for line in range(depth)]
    findings = [
        finding(test, f"worker-{n}", origin=START._replace(line=n), through=frames, stack=tuple(frames))
        for n, test in enumerate(tests[::50])
    ]
    spans = [Span(cause_name(each), 50 * n, 49_999) for n, each in enumerate(findings)]
    page = html_report.render(Report(findings, timeline=[Lane("", tests, ("." * 9 + "F") * 5000, spans)]))
    assert len(page.encode()) < 2_000_000
    assert page.count("<details") == 1000


@pytest.mark.parametrize("args", [(), (*XDIST, "--dist=loadfile")], ids=["alone", "xdist"])
def test_the_timeline_has_the_tests_that_a_leak_overlapped(suite, args):
    source = """
        STOP = threading.Event()
        def test_before(): assert 0
        def test_leaks(): KEPT.append(leak(until=STOP))
        def test_disturbed(): assert 0
        def test_stops_it(): STOP.set(), KEPT[0].join()
        def test_after(): assert 0
    """
    outcome = suite(source, "--threadguard-html=out/page.html", *args)
    (lane,) = outcome.report["timeline"]
    assert (lane["outcomes"], [(each["first"], each["last"]) for each in lane["spans"]]) == ("FEF.F", [(1, 3)])
    page = (suite.path / "out" / "page.html").read_text(encoding="utf-8")
    rows = {label: re.findall(r"::(\w+)", text) for label, text in re.findall(r"<dt>([^<]*)<dd>([^<]*)", page)}
    assert rows["began in"] == ["test_leaks"]
    assert rows["overlapped"] == ["test_disturbed", "test_stops_it"]
    assert rows["of which failed"] == ["test_disturbed"]


@pytest.mark.parametrize("level", ["error", "warn"])
def test_what_can_no_longer_run_overlaps_no_test(suite, level):
    source = """
        async def test_task(): KEPT.append(asyncio.create_task(asyncio.sleep(60)))
        async def test_timer(): KEPT.append(asyncio.get_running_loop().call_later(60, print))
        def test_closes_its_loop_later():
            KEPT.append(loop := asyncio.new_event_loop())
            KEPT.append(loop.call_later(60, repr))
        def test_closes_it(): KEPT[-2].close()
        def test_bystander(): pass
    """
    (lane,) = suite(source, *ASYNCIO, level=level).report["timeline"]
    spans = sorted((each["first"], each["last"]) for each in lane["spans"])
    assert spans[:2] == [(0, 0), (1, 1)]
    assert max(last for _, last in spans) < 4


def test_a_hang_comes_first_among_the_errors():
    page = html_report.render(Report([finding(), finding(), finding(name="stuck", kind="hang")]))
    assert re.findall(r"<span>\d\. (\w+)", page) == ["hang", "thread"]


def test_what_does_not_fit_the_page_is_counted(monkeypatch):
    monkeypatch.setattr(html_report, "_BYTES_FOR_CAUSES", 3000)
    monkeypatch.setattr(html_report, "_BYTES_FOR_RULES", 100)
    page = Page(html_report.render(Report([finding(name=f"poller{number}") for number in range(20)])))
    left_out = int(re.search(r"(\d+) more causes did not fit", page.text)[1])
    assert page.text.count("error: thread") == 20 - left_out > 0
    assert "There are too many for this page" in page.text
