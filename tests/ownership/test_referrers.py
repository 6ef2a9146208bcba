import shutil

import pytest
from harness import XDIST

HELD = """
        class Slotted:
            __slots__ = ("items",)

        class Worker:
            def __init__(self):
                self.inner = Slotted()
                self.inner.items = [None, leak('say "hi"')]

        class Lease:
            __slots__ = ()
            def stop(self):
                pass

        class Pool:
            leases = {}

        REGISTRY = {}

        def test_thread():
            REGISTRY["main"] = Worker()

        @pytest.mark.must_stop([Lease])
        def test_resource():
            Pool.leases[7] = Lease()

        @pytest.mark.must_stop([Lease])
        def test_only_we_hold_it():
            Lease()
"""


def test_the_chain_has_attribute_names_and_none_of_our_references(suite):
    outcome = suite(HELD, "--threadguard-referrers")
    chains = ["".join(link["step"] for link in each["held_by"]) for each in outcome.errors]
    assert chains == ["test_it.REGISTRY['main'].inner.items[1]", "test_it.Pool.leases[7]", ""]
    assert "  held by   test_it.REGISTRY['main'].inner.items[1]  (Thread)" in outcome.text
    assert "  held by   no module refers to it" in outcome.text


def test_a_holder_in_the_users_code_comes_before_a_nearer_one_in_a_library(suite):
    source = """
        class Poller:
            def run(self):
                NEVER.wait()

        def test_far():
            logging.nearer = thread = threading.Thread(target=NEVER.wait, daemon=True)
            thread.start()
            KEPT.append([[thread]])

        def test_only_its_own_object():
            poller = Poller()
            poller.thread = threading.Thread(target=poller.run, daemon=True)
            poller.thread.start()

        def test_nobody():
            leak()
    """
    outcome = suite(source, "--threadguard-referrers")
    chains = ["".join(link["step"] for link in each["held_by"]) for each in outcome.errors]
    assert chains == ["test_it.KEPT[0][0][0]", "<test_it.Poller>.thread", ""]
    assert "_active" not in outcome.text


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_one_graph_a_cause(suite, args):
    suite(HELD, "--threadguard-graphs=graphs", *args)
    graphs = sorted((suite.path / "graphs").glob("*.dot"))
    assert len(graphs) == 2
    assert any("thread 'say \\\"hi\\\"'" in graph.read_text() for graph in graphs)
    assert len(list((suite.path / "graphs").glob("*.png"))) == (2 if shutil.which("dot") else 0)


def test_the_search_gives_up_when_its_time_is_spent(suite):
    suite.file("conftest.py", "from pytest_threadguard.ownership import referrers\nreferrers._SECONDS_IN_ALL = -1")
    assert "held by   the search ran out of time" in suite(HELD, "--threadguard-referrers").text
