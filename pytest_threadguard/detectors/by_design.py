"""Threads and processes of well-known libraries that outlive a test by design.

Each is matched on what it runs or who started it, so a user's thread with a similar name stays visible.
"""

RULES = {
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
    "kind=thread target=gevent._monitor.*": "the hub's monitor lives as long as the hub",
    "kind=thread target=anyio._core._asyncio_selector_thread.*": "one selector serves every loop until exit",
    'kind=process name="* -m anyio.to_process"': "anyio keeps its workers for the next call, and ends them itself",
    "kind=loop-timer target=aiohttp.*._send_heartbeat": "a closed websocket may leave its private timer armed",
    "kind=thread target=asyncio.unix_events.*._do_waitpid": "ends with its child, which is judged itself",
    "kind=task target=anyio._backends._asyncio._shutdown_process_pool_on_exit": "waits to be cancelled at loop close",
}

ANYIO_WORKER = "anyio._backends._asyncio.WorkerThread.run"
# Workers that a library keeps for reuse. An idle one is not a leak; one that is stuck in a job is.
# Each has the module, and part of the line, that is on its stack only while it runs a job.
REUSED_WORKERS = {
    "trio._core._thread_cache.WorkerThread._work": ("trio._threads", "sync_fn"),
    ANYIO_WORKER: ("anyio._backends._asyncio", "context.run("),
}

# Runs the bodies of anyio's tests and fixtures.
RUNNER_TASKS = frozenset({"anyio._backends._asyncio.TestRunner._run_tests_and_fixtures"})
