import subprocess
import weakref

import pytest

from pytest_threadguard.runtime.weak_copies import weak_copy


class Thing:
    def __repr__(self):
        return "a thing"


class Secretive(Exception):
    def __str__(self):
        return f"refused {self.args[0]}"


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("tea"),
        lambda: KeyError(("tea", 1)),
        lambda: FileNotFoundError(2, "No such file", "menu.txt"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        lambda: RuntimeError(ValueError("inner")),
        lambda: subprocess.CalledProcessError(returncode=3, cmd=["ls", "-l"]),
        lambda: Secretive("ann", "her password"),
        lambda: pytest.fail.Exception("in a job"),
    ],
)
def test_an_error_that_has_gone_reads_as_it_did(make):
    copy = weak_copy(make())
    assert str(copy()) == str(make())


def test_an_object_is_used_while_it_lives_and_is_not_kept():
    thing = Thing()
    ref, copy = weakref.ref(thing), weak_copy(ValueError({"items": [thing]}))
    assert str(copy()) == "{'items': [a thing]}"
    del thing
    assert ref() is None
    assert str(copy()) == "{'items': [<Thing>]}"


def test_copying_runs_none_of_the_values_code_and_rebuilding_no_constructor_or_finalizer():
    calls = []

    class Loud(Exception):
        def __init__(self, text):
            calls.append("init")

        def __str__(self):
            calls.append("str")
            return "loud"

    class Closing(Loud):
        def __del__(self):
            calls.append("del")

    loud, closing = weak_copy(Loud("first")), weak_copy(Closing("second"))
    assert calls == ["init", "init", "del"]
    assert (str(loud()), str(closing())) == ("loud", "second")
    assert calls[3:] == ["str"]


def test_an_error_that_needs_what_has_gone_falls_back_on_its_message():
    class Failed(Exception):
        def __str__(self):
            return self.args[1].url

    copy = weak_copy(Failed("no answer", Thing()))
    assert str(copy()) == "no answer"


def test_a_value_that_holds_itself():
    endless = []
    endless.append(endless)
    assert "<list>" in str(weak_copy(endless)())
