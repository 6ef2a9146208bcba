def test_a_thread_from_the_low_level_module_leaks_like_any_other(suite):
    outcome = suite(
        """
        import _thread

        def test_forgets():
            _thread.start_new_thread(NEVER.wait, ())  # origin

        def test_ends():
            done = threading.Event()
            _thread.start_new_thread(lambda *, event: event.set(), (), {"event": done})
            assert done.wait(30)

        def test_what_it_starts_is_the_tests():
            go, done = threading.Event(), threading.Event()
            _thread.start_new_thread(lambda: (go.wait(), leak(), done.set()), ())
            go.set()
            assert done.wait(30)

        def test_wrong_calls_raise_as_ever():
            for arguments in [(1, ()), (int, []), (int, (), 1), (int,)]:
                with pytest.raises(TypeError):
                    _thread.start_new_thread(*arguments)
    """,
        grace="0.5",
    )
    outcome.assert_blames(("thread", "test_forgets"), ("thread", "test_what_it_starts_is_the_tests"))
    assert outcome.errors[0]["target"] == "threading.Event.wait"
