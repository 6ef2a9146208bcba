import asyncio
import contextvars
import functools
import os
import threading
from pathlib import Path
from unittest import mock

import pytest

from pytest_threadguard.introspection.stacks import Stacks
from pytest_threadguard.introspection.trampolines import behind_trampolines
from pytest_threadguard.recorder.code_info import CodeTable
from pytest_threadguard.runtime.names import dotted_name

LIBRARY = """
import time

def call(function, *args): function(*args)
def either(first, second): first() or second()
def guarded(function): return lambda *args: function(*args)

def poll(check):
    while check(): ...

class Periodic:
    def __init__(self, **attributes): vars(self).update(attributes)
    def run(self): self.callback()
    def tick(self): self.clock(), self.on_tick()
    def __call__(self): self.callback()
"""
JUMPS_BACK = """
def handles(call):
    try: call()
    except KeyError: pass
    print(), print(), print()

def locks(call):
    with LOCK: call()
    print(), print(), print()

def lists(call): call([each for each in "ab"])

def retries(call):
    while True:
        try: return call()
        except KeyError: pass
"""
lib = type(os)("lib")
exec(compile(LIBRARY, os.path.join(os.sep, "site-packages", "lib.py"), "exec"), vars(lib))
STACKS = Stacks(CodeTable(str(Path(__file__).parent)))
EVENT = threading.Event()


def remind(*args): ...


def forget(): ...


class Hostile:
    def __call__(self): ...

    def __getattribute__(self, name):
        raise AssertionError(name)


def named(function, *arguments):
    return dotted_name(behind_trampolines(function, arguments, STACKS)).removeprefix(f"{__name__}.")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ((remind, forget), "remind"),
        ((lib.call, functools.partial(remind, forget)), "remind"),
        ((lib.call, lib.call, remind), "remind"),
        ((functools.partial(lib.call, function=remind),), "remind"),
        ((lib.guarded(lib.guarded(remind)),), "remind"),
        ((contextvars.Context().run, remind), "remind"),
        ((lib.call, lib.Periodic(callback=remind, on_error=forget).run), "remind"),
        ((lib.Periodic(callback=remind),), "remind"),
        ((lib.Periodic(clock=os.times, on_tick=remind).tick,), "remind"),
        ((lib.poll, remind), "remind"),
        ((lib.call, Hostile()), "Hostile"),
        ((lib.call, EVENT.set), "threading.Event.set"),
        ((lib.Periodic(callback=EVENT.set).run,), "threading.Event.set"),
        ((lib.poll, EVENT.is_set), "lib.poll"),
        ((lib.Periodic(clock=os.times).tick,), "lib.Periodic.tick"),
        ((lib.either, remind, forget), "lib.either"),
        ((lib.call, Hostile), "lib.call"),
    ],
)
def test_what_is_named(call, name):
    assert named(*call) == name


def test_only_a_real_loop_makes_a_worker(tmp_path):
    (file := tmp_path / "site-packages" / "lib.py").parent.mkdir()
    file.write_text(JUMPS_BACK)
    exec(compile(JUMPS_BACK, file, "exec"), functions := {"__name__": "lib"})
    for name in "handles", "locks", "lists":
        assert named(functions[name], EVENT.set) == "threading.Event.set"
    assert named(functions["retries"], EVENT.set) == "lib.retries"


def test_a_cycle_ends_and_a_mock_is_left_alone():
    periodic, callback = lib.Periodic(), mock.Mock()
    periodic.callback = periodic.run
    assert named(periodic.run) == "lib.Periodic.run"
    assert (named(lib.call, callback), callback.mock_calls) == ("unittest.mock.Mock", [])


def test_a_coroutine_that_a_thread_runs():
    async def serve(): ...

    coroutine = serve()
    assert named(asyncio.run, coroutine).endswith(".serve")
    coroutine.close()


def test_tornados_timers():
    ioloop = pytest.importorskip("tornado.ioloop")

    async def names():
        ioloop.PeriodicCallback(remind, 60_000).start()
        ioloop.IOLoop.current().call_later(60, forget)
        timers = list(asyncio.get_running_loop()._scheduled)
        found = {named(each._callback, *each._args) for each in timers}
        for each in timers:
            each.cancel()
        return found

    assert asyncio.run(names()) == {"remind", "forget"}


def test_a_closure_of_cythons():
    cygrpc = pytest.importorskip("grpc._cython.cygrpc")
    target = cygrpc.ForkManagedThread(target=lib.poll)._thread._target
    assert dotted_name(target).startswith("grpc._cython.cygrpc.")
    assert named(target) == "lib.poll"
