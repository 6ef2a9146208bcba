"""Qt's threads, jobs, timers and slots, with both bindings."""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from harness import needs

from pytest_threadguard.detectors.qt.slot_errors import SlotErrors

PYTEST_QT = ("-p", "pytest-qt")
HEAD = """
import gc, sys, threading
from unittest import mock
import pytest
from BINDING import QtCore
from BINDING.QtCore import QObject, QRunnable, Qt, QThread, QThreadPool, QTimer
from BINDING.QtWidgets import QApplication, QLabel, QLineEdit

Signal = getattr(QtCore, "Signal", None) or QtCore.pyqtSignal
APP = QApplication([])
KEPT = []

def run_events(milliseconds):
    loop = QtCore.QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()
"""


@pytest.fixture(params=["PySide6", "PyQt6"])
def qt(request, suite, monkeypatch):
    needs(request.param)
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    monkeypatch.setenv("PYTEST_QT_API", request.param)
    return lambda source: suite.write(source, prelude=HEAD.replace("BINDING", request.param))


def test_threads_and_jobs(suite, qt):
    qt("""
        STOP = threading.Event()
        POOL = QThreadPool.globalInstance()
        POOL.setMaxThreadCount(20)

        @pytest.fixture(scope="session", autouse=True)
        def end_everything():
            yield
            STOP.set()
            POOL.waitForDone()
            for thread in KEPT:
                thread.quit()
                thread.wait()

        class Waiter(QThread):
            def run(self):
                STOP.wait()

        class Job(QRunnable):
            def __init__(self, until, deletes=True):
                super().__init__()
                self.until, self.done = until, threading.Event()
                self.setAutoDelete(deletes)

            def run(self):
                self.until.wait()
                self.done.set()

        def start(thread):
            KEPT.append(thread)
            thread.start()  # origin
            return thread

        def submit(job):
            POOL.start(job)  # origin
            return job

        def test_subclass():
            start(Waiter())

        def test_event_loop():
            start(QThread())

        def test_stopped():
            thread = start(QThread())
            thread.quit()
            thread.wait()

        def test_started_again():
            start(KEPT[-1])

        IDLE = QThread()
        KEPT.insert(0, IDLE)

        def test_older_object():
            IDLE.start()  # origin

        def test_never_started():
            KEPT.append(QThread())
            assert callable(KEPT[-1].start)

        @pytest.fixture(scope="module")
        def service():
            thread = start(QThread())
            yield thread
            thread.quit()
            thread.wait()

        def test_a_fixtures_thread(service):
            service.start()

        TIMERS = []

        def ticking_worker():
            thread, timer = QThread(), QTimer()
            timer.setInterval(50)
            timer.moveToThread(thread)
            thread.started.connect(timer.start)
            TIMERS.append(timer)
            start(thread)
            while not timer.isActive():
                QThread.msleep(1)
            return thread

        def test_thread_with_a_timer():
            ticking_worker()

        def test_timer_of_an_ended_thread():
            thread = ticking_worker()
            thread.quit()
            thread.wait()

        def test_runnable():
            submit(Job(STOP))

        def test_kept_runnable():
            TIMERS.append(submit(Job(STOP, deletes=False)))

        def wait(event=STOP):
            event.wait()

        def test_function():
            submit(wait)

        @pytest.mark.parametrize("deletes", [True, False])
        def test_job_ends_on_a_busy_pool(deletes):
            job = submit(Job(threading.Event(), deletes))
            TIMERS.append(job)
            job.until.set()
            job.done.wait()

        def test_function_ends_on_a_busy_pool():
            done = threading.Event()
            submit(lambda: done.set())
            done.wait()
    """)
    outcome = suite.run(*PYTEST_QT, grace="0.3")
    threads = ["test_subclass", "test_event_loop", "test_started_again", "test_thread_with_a_timer"]
    threads.append("test_older_object")
    jobs = ["test_runnable", "test_kept_runnable", "test_function"]
    outcome.assert_blames(*(("thread", each) for each in threads), *(("job", each) for each in jobs))
    assert outcome.at("warn") == []


def test_timers(suite, qt):
    qt("""
        class Clock(QLabel):
            def __init__(self, has_parent=True, slot=None):
                super().__init__()
                self.timer = QTimer(self if has_parent else None)
                self.timer.timeout.connect(slot or self.clear)
                self.timer.start(5)  # origin

            def later(self):
                pass

        def kept(obj):
            KEPT.append(obj)
            return obj

        def shoot(*arguments):
            QTimer.singleShot(*arguments)  # origin

        def test_active():
            kept(Clock())

        def test_shot():
            shoot(60_000, lambda: None)

        def test_shot_through_an_instance():
            QTimer().singleShot(60_000, kept(Clock(slot=int)).later)  # origin
            KEPT[-1].timer.stop()

        POLLS = []

        def poll():
            POLLS.append(None)
            shoot(10, poll)

        def test_chain_of_shots():
            poll()
            while len(POLLS) < 5:
                run_events(1)

        def test_slot_that_starts_more():
            kept(Clock(slot=lambda: shoot(60_000, int)))

        class Rearming(QObject):
            def __init__(self):
                super().__init__()
                self.timer = QTimer(self, singleShot=True)
                self.timer.timeout.connect(self.arm)
                self.arm()

            def arm(self):
                self.timer.start(30)  # origin
                shoot(1, int)

        def test_rearming():
            rearming = kept(Rearming())
            run_events(5)
            rearming.timer.start(30)

        def test_while_the_leaks_fire():
            run_events(100)

        def test_stopped():
            kept(Clock()).timer.stop()

        def test_dropped():
            Clock(slot=int)

        @pytest.mark.parametrize("has_parent", [True, False])
        def test_deleted_by_qtbot(qtbot, has_parent):
            clock = kept(Clock(has_parent))
            qtbot.addWidget(clock)
            shoot(60_000, clock.later)
            shoot(60_000, clock.close)

        class Animation:
            def __init__(self, widget):
                self.widget, self.timer = widget, QTimer()
                self.timer.start(5)  # origin

        def test_helper_that_only_qt_holds(qtbot):
            label = QLabel()
            qtbot.addWidget(label)
            label.setProperty("animation", Animation(label))

        def test_helper_that_outlives_its_widget(qtbot):
            label = QLabel()
            qtbot.addWidget(label)
            kept(Animation(label))

        @pytest.mark.parametrize("cls, name", [(QTimer, "start"), (QTimer, "singleShot"), (QThreadPool, "start")])
        def test_mocked(cls, name):
            with mock.patch.object(cls, name, autospec=True) as method:
                getattr(cls(), name)(5, int)
            method.assert_called_once()

        def test_deleted_on_close():
            clock = kept(Clock())
            clock.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            clock.close()

        @pytest.fixture
        def clock():
            return Clock(slot=int)

        def test_freed_with_its_fixture(clock):
            pass

        @pytest.fixture(scope="module")
        def shared():
            clock = Clock(slot=lambda: shoot(0, int))
            yield clock
            clock.timer.stop()

        def test_a_fixtures_timer(shared):
            shared.timer.start(1)
            run_events(10)

        def test_fired(qtbot):
            for delay in (0, 3, 21, 55, 100):
                with qtbot.waitCallback() as callback:
                    shoot(delay, callback)

        def test_timeout_of_a_loop_that_is_freed():
            loop = QtCore.QEventLoop()
            shoot(60_000, loop.quit)

        def test_through_the_class():
            QTimer.start(kept(QTimer()), 60_000)  # origin

        def test_no_delay():
            shoot(0, int)
            shoot(4, int)
            kept(QTimer(singleShot=True)).start(4)

        def test_shot_that_qt_refuses():
            shoot(-1, int)

        def test_shot_in_a_thread_with_no_loop():
            (thread := threading.Thread(target=shoot, args=[60_000, int])).start()
            thread.join()

        def test_thread_started_by_a_thread():
            (outer := threading.Thread(target=lambda: threading.Thread().start())).start()
            outer.join()

        def test_shot_with_no_delay_that_is_still_pending(threadguard):
            before = threadguard.snapshot()
            shoot(0, int)
            assert not threadguard.leaks_since(before)

        def test_a_signal_gets_the_real_slot():
            edit, timer = QLineEdit(), QTimer(interval=700)
            edit.textChanged.connect(timer.start)
            edit.setText("x")
            assert timer.isActive() and timer.interval() == 700
            edit.textChanged.disconnect(timer.start)
    """)
    outcome = suite.run(*PYTEST_QT)
    guilty = ["active", "shot", "shot_through_an_instance", "chain_of_shots", "slot_that_starts_more", "rearming"]
    guilty += ["through_the_class", "helper_that_outlives_its_widget"]
    assert {name for _, name in outcome.blamed()} == {f"test_{each}" for each in guilty}
    # The helper is known to have leaked only once its widget has been deleted, in a later test.
    outcome.assert_blames(*outcome.blamed(), failed=[f"test_{each}" for each in guilty[:-1]])
    assert outcome.blamed().count(("loop-timer", "test_chain_of_shots")) == 1
    assert outcome.at("warn") == []


SLOTS = """
    class Till(QObject):
        scanned = Signal()

        def fail(self):
            raise KeyError("coffee")  # origin

    def scan():
        till = Till()
        till.scanned.connect(till.fail)
        till.scanned.emit()

    def test_direct():
        scan()

    @pytest.mark.qt_no_exception_capture
    def test_queued():
        till = Till()
        QTimer.singleShot(0, till.fail)
        APP.processEvents()

    class Loader(QThread):
        def run(self):
            1 / 0

    def test_thread():
        loader = Loader()
        loader.start()  # origin
        loader.wait()

    def test_job():
        pool = QThreadPool()
        pool.start(lambda: 1 / 0)  # origin
        pool.waitForDone()

    def test_own_hook(monkeypatch):
        monkeypatch.setattr(sys, "excepthook", lambda *info: KEPT.append(info[0]))
        scan()
        assert KEPT == [KeyError]

    def test_hook_called_by_hand():
        try:
            1 / 0
        except ZeroDivisionError:
            sys.__excepthook__(*sys.exc_info())
"""


def test_errors_without_pytest_qt(suite, qt):
    qt(SLOTS)
    guilty = ["test_direct", "test_queued", "test_thread", "test_job"]
    suite.run().assert_blames(*(("lost-error", each) for each in guilty))


@pytest.mark.parametrize("qt", ["PySide6"], indirect=True)
def test_what_pytest_qt_reports_is_not_repeated(suite, qt):
    qt(SLOTS)
    failed = ["test_direct", "test_queued", "test_thread", "test_job"]
    suite.run(*PYTEST_QT).assert_blames(("lost-error", "test_queued"), failed=failed)


@pytest.mark.parametrize("qt", ["PyQt6"], indirect=True)
def test_a_thread_is_named_before_qt_aborts_even_at_warn_with_no_report(suite, qt):
    qt("""
        class Window(QObject):
            def __init__(self):
                super().__init__()
                self.cycle, self.worker = self, QThread(self)
                self.worker.start()

        def test_forgets():
            gc.disable()
            Window()

        def test_innocent():
            import os
            os._exit(3)  # As an abort does, but without a core file.
    """)
    options = ["-p", "threadguard", "--threadguard=warn", "--threadguard-grace=0.1"]
    result = suite.pytester.runpytest_subprocess(*options, timeout=120)
    assert result.ret == 3
    assert re.search(r"thread 'QThread' outlived test_it.py::test_forgets", result.stderr.str())


def test_pysides_features_still_work(suite):
    needs("PySide6")
    source = """
        from PySide6.QtCore import QCoreApplication, QTimer
        from __feature__ import snake_case, true_property

        APP = QCoreApplication([])

        def test_it():
            timer = QTimer()
            timer.start(5)
            assert timer.active
            timer.stop()
    """
    suite(source, "-W", "error").assert_clean()


def test_a_second_binding_adds_no_second_hook():
    detector, hooks = SlotErrors(), [sys.excepthook]
    detector.start_monitoring(mock.Mock())
    try:
        for name in "PyQt6.QtCore", "PySide6.QtCore":
            detector.bindings[name] = binding = SimpleNamespace(name=name)
            detector.watch(binding)
            hooks.append(sys.excepthook)
    finally:
        detector.stop_monitoring()
    assert hooks[0] is not hooks[1] is hooks[2]
