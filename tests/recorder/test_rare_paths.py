"""Uncommon but proper uses of what the recorder watches. They share one run, since each is quick."""

SOURCE = """
    import collections
    from unittest import mock

    async def notify():
        pass

    class Client:
        def __init__(self):
            self.closing = threading.Event()

        def send(self):
            self.worker = leak("{self}".format(**locals()), until=self.closing)

    class Nesting(ThreadPoolExecutor):
        def __init__(self):
            super().__init__(thread_name_prefix=mock.Mock(__bool__=lambda _: bool(ThreadPoolExecutor()) and False))

    @pytest.fixture(scope="module")
    def client():
        yield (client := Client())
        client.closing.set()

    @pytest.fixture
    def finished_fixture():
        leak()

    def test_a_fixtures_method_that_reads_its_locals(client):
        client.send()

    def test_a_pool_made_while_another_is():
        with Nesting() as pool:
            pool.submit(int)

    def test_a_patch_of_another_mapping():
        with mock.patch.dict(mapping := collections.UserDict(), a=1):
            assert mapping == {"a": 1}

    def test_a_block_counts_a_fixture_only_once_that_has_finished(threadguard, request):
        with threadguard.no_leaks():
            request.getfixturevalue("finished_fixture")

    def test_lost_when_its_variable_is_reused():
        result = notify()  # origin
        result = None
"""


def test_each_gets_the_usual_verdict(suite):
    outcome = suite(SOURCE)
    outcome.assert_blames(("lost-error", "test_lost_when_its_variable_is_reused"), ("thread", "finished_fixture"))
    assert outcome.at("warn") == []
