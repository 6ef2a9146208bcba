"""What we know of other libraries, by role. Each row has its reason.

A row is the last resort: first look for a general rule that gets the case right.
"""

# Ignore rules for what outlives a test by design. Each matches on what it runs or who started it, so that a
# user's thread with a similar name stays visible.
BY_DESIGN = {
    "kind=thread target=pytest_timeout.timeout_timer": "times the whole test, and is cancelled after teardown",
    "kind=thread target=pytest_rerunfailures.*StatusDB.run_*": "shares rerun counts with xdist workers",
    "kind=thread target=execnet.*": "carries pytest-xdist's messages",
    "kind=process started_by=xdist.workermanage": "a pytest-xdist worker",
    "kind=thread target=debugpy.*": "the debugger's connection",
    "kind=thread target=pydevd.*": "the debugger's engine",
    "kind=thread target=_pydevd_bundle.*": "the debugger's engine",
    "kind=thread target=_pydev_bundle.*": "the debugger's engine",
    "kind=process started_by=debugpy.server.api": "the debugger's adapter",
    "kind=thread target=tqdm._monitor.TMonitor.run": "one monitor serves every progress bar until exit",
    "kind=thread target=pycares._ChannelShutdownManager.*": "one helper destroys every closed channel",
    "kind=thread started_by=fsspec.asyn.get_loop": "one loop serves every async file system",
    "kind=thread target=dask.threaded.* started_by=dask.threaded.get": "the default pool serves every computation",
    "started_by=joblib.externals.loky.*": "joblib keeps its workers for the next call",
    "kind=thread target=gevent.threadpool.*": "the hub's workers live as long as the hub",
    "kind=thread target=twisted._threads.* name=PoolThread-twisted.internet.reactor-*": "its jobs are judged",
    "kind=thread target=gevent._monitor.*": "the hub's monitor lives as long as the hub",
    "kind=thread target=anyio._core._asyncio_selector_thread.*": "one selector serves every loop until exit",
    "kind=thread target=*.resource_sharer._ResourceSharer._serve": "serves every connection that is sent to a process",
    "kind=loop-timer target=aiohttp.*._send_heartbeat": "a closed websocket may leave its private timer armed",
    "kind=thread target=asyncio.unix_events.*._do_waitpid": "ends with its child, which is judged itself",
    "kind=loop-timer target=twisted.internet.asyncioreactor.*": "wakes the reactor, whose calls are judged",
    "kind=task target=asyncio.windows_events.*.accept_coro": "closes the spare socket of a server's next connection",
    "kind=task target=anyio._backends._asyncio._shutdown_process_pool_on_exit": "waits to be cancelled at loop close",
}

# Patterns for the command lines of helper processes. Libraries have their own copies of multiprocessing's.
HELPER_COMMANDS = {
    r"from [\w.]*\b(resource|semaphore)_tracker import main": "cleans up after the whole process",
    r"from [\w.]*\bforkserver import main": "starts every later worker",
    r"(?i:\\conhost\.exe)\b": "Windows' console for a child, which ends with its last user",
    r" -m anyio\.to_process$": "anyio keeps its workers for the next call, and ends them itself",
}

ANYIO_WORKER = "anyio._backends._asyncio.WorkerThread.run"
# Workers that a library keeps for reuse. An idle one is not a leak; one that is stuck in a job is.
# Each has the module, and part of the line, that is on its stack only while it runs a job.
REUSED_WORKERS = {
    "trio._core._thread_cache.WorkerThread._work": ("trio._threads", "sync_fn"),
    ANYIO_WORKER: ("anyio._backends._asyncio", "context.run("),
}

RUNNER_TASKS = {
    "anyio._backends._asyncio.TestRunner._run_tests_and_fixtures": "runs the bodies of anyio's tests and fixtures",
}
# A task made here, other than by create_task, is awaited by the task that made it.
SUPERVISING_MODULES = {
    "asyncio.tasks": "gather, wait_for and shield",
    "asyncio.taskgroups": "TaskGroup",
    "asyncio.staggered": "racing connection attempts",
    "anyio._backends._asyncio": "anyio's task groups",
}
LOOP_CLASSES = {
    "asyncio:BaseEventLoop": "the base of the standard library's loops",
    "uvloop:Loop": "a Python subclass of a C type, and no BaseEventLoop",
}
# Beginnings of the dotted names of functions.
LOOPS_OWN_HANDLES = {
    "trio._core._wakeup_socketpair.": "wakes trio's loop, and is closed as trio.run returns",
    "twisted.internet.tcp._accept": "the reactor closes a server's end once it sees that the client has closed",
    "twisted.internet.tcp._FileDescriptorReservation.": "one spare descriptor serves every port",
}
ASYNC_TEST_RUNNERS = {
    "pytest_asyncio.": "makes and closes the loop of a test",
    "anyio.pytest_plugin.": "makes and closes the loop of a test",
    "unittest.async_case.": "makes and closes the loop of a test",
}
RUNNERS_LOOP_HANDLERS = {
    "anyio._backends._asyncio.TestRunner._exception_handler": "sees a task's error only if it is collected in time",
}
PYTESTS_THREAD_HOOK = "_pytest.threadexception."
"""It lists a thread's exception under whichever test is running."""
PYTESTS_UNRAISABLE_HOOK = "_pytest.unraisableexception."
END_OF_PYTEST_WARNS = "_pytest.recwarn:WarningsChecker.__exit__"
"""It issues again the warnings that its `expected_warning` and `match_expr` do not cover."""
MOCK_MODULES = {"unittest.mock": "the standard library's", "mock.mock": "its backport"}
# A stack ends at these: what lies outside them did not make the call.
TWISTED_RUNS_CALLS = "twisted.internet.base.ReactorBase.runUntilCurrent"
TWISTED_RUNS_IO = (
    "twisted.internet.posixbase._PollLikeMixin._doReadOrWrite",
    "twisted.internet.selectreactor.SelectReactor._doReadOrWrite",
    "twisted.internet.kqreactor.KQueueReactor._doWriteOrRead",
    "twisted.internet.asyncioreactor.AsyncioSelectorReactor._readOrWrite",
)
RUNNING_FRAMES = {
    "trio._core._run.unrolled_run": "steps trio's tasks",
    TWISTED_RUNS_CALLS: "runs Twisted's delayed calls",
    **dict.fromkeys(TWISTED_RUNS_IO, "serves one of Twisted's ports or connections"),
}

# These classes keep what tests hand to them, so to be kept by an older one of them makes nothing the session's.
HOLDS_WORK_OF_OTHERS = {"twisted": ("ReactorBase",), "gevent": ("Hub", "Group")}
# These classes run or take work for others, so a fixture that returns one does not own what passes through it.
RUNS_WORK_FOR_OTHERS = {
    "asyncio": ("AbstractEventLoop", "AbstractEventLoopPolicy", "_AbstractEventLoopPolicy", "Runner"),
    "backports": ("Runner",),
    "anyio": ("TestRunner", "BlockingPortal"),
    "tornado": ("IOLoop",),
    **HOLDS_WORK_OF_OTHERS,
    "concurrent": ("Executor",),
    "multiprocessing": ("Pool",),
}

TESTING_PACKAGES = {
    "_pytest": "runs the tests",
    "pytest": "runs the tests",
    "pluggy": "calls pytest's hooks",
    "pytest_threadguard": "our own code",
}
PYTESTS_LIBRARIES = {"iniconfig": "reads its settings", "packaging": "compares versions", "pygments": "colours output"}
PASSING_ON = {
    "asyncio.base_events": "a loop runs the work of others",
    "asyncio.selector_events": "a loop runs the work of others",
    "asyncio.unix_events": "a loop runs the work of others",
    "asyncio.events": "its handles and its policy are no user's objects",
    "asyncio.runners": "a runner runs the work of others",
    "concurrent.futures.thread": "a pool runs the work of others",
    "contextlib": "it only enters and leaves a block",
}
"""Nobody owns anything through the objects of these modules, so a note need not read them."""

STARTS_FOR_OTHERS = (
    "threading",
    "subprocess",
    "asyncio",
    "uvloop",
    "concurrent",
    "contextlib",
    "unittest",
    "multiprocessing.process",
)
"""Beginnings of module names. Their objects are the resource itself, or only pass on a call, so they hold nothing."""
# Beginnings of module names. Their threads and alarms have nothing to do with a test.
TOOLS = {
    "pytest_timeout": "times the test",
    "pytest_rerunfailures": "shares rerun counts with xdist workers",
    "execnet": "carries pytest-xdist's messages",
    "xdist": "hands out the tests",
    "pydevd": "the debugger's engine",
    "_pydev": "the debugger's engine",
    "debugpy": "the debugger's connection",
}
DEBUGGERS = {"pydevd": "PyCharm's and VS Code's engine", "debugpy": "VS Code's connection"}
TRACING_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd")
"""Beginnings of the modules whose trace function means that somebody is debugging."""
# By module and function. A thread that is in one of these has stopped at a breakpoint.
DEBUGGER_PROMPTS = {
    **{("bdb", f"dispatch_{event}"): "pdb, ipdb and pudb" for event in ("line", "call", "return", "exception")},
    ("pdb", "interaction"): "pdb after a failure, and at breakpoint() from 3.13",
    ("pydevd", "do_wait_suspend"): "PyCharm and VS Code",
}
TIMEOUT_PLUGIN, TIMEOUT_PLUGIN_DUMP = "pytest_timeout", "dump_stacks"
"""Both of its methods call this once they have decided to end a test, and it has no hook for that moment."""
# Time spent in these is not the time of the code that they trace.
TRACERS = {
    "coverage.": "measures coverage",
    "bdb.": "pdb's engine",
    "pdb.": "the debugger",
    "_pydevd_bundle.": "the debugger's engine",
}
# Their locks guard only their own state, and order nothing of the test's.
PRIVATE_LOCK_USERS = {**TESTING_PACKAGES, "execnet": "guards its channels"}
LOCKS_ANYWHERE = {"coverage": "its callback locks wherever code first runs, even in the middle of a switch of threads"}
# While a schedule runs on virtual time, these still get the real clock.
ON_REAL_TIME = {
    **TESTING_PACKAGES,
    "coverage": "times its own work",
    "execnet": "waits for another process",
    "freezegun": "reads the clock that it then fakes",
}
RUNTIME_PACKAGES = ("PySide6", "PyQt6", "twisted", "gevent")
"""Like the standard library, they serve every purpose, so a name of theirs does not tell one cause from another."""
GREEN_THREAD_PACKAGES = ("gevent", "eventlet")
"""Both replace threading's functions, so that a thread is a greenlet."""
