CONFTEST = """
import functools, subprocess, threading, types
from concurrent.futures import ThreadPoolExecutor

class Proxy:
    def __init__(self, wrapped, wrapper):
        self.__wrapped__, self.wrapper = wrapped, wrapper

    def __get__(self, instance, cls=None):
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args, **kwargs):
        return self.wrapper(self.__wrapped__, *args, **kwargs)

def traced_start(start, thread):
    target = thread._target
    thread._target = lambda *args: target(*args)
    start(thread)

def traced_submit(submit, pool, function, *args):
    return submit(pool, lambda: function(*args))

def traced_popen(*args, real=subprocess.Popen.__init__, **kwargs):
    real(*args, **kwargs)

threading.Thread.start = Proxy(threading.Thread.start, traced_start)
ThreadPoolExecutor.submit = Proxy(ThreadPoolExecutor.submit, traced_submit)
subprocess.Popen.__init__ = traced_popen
"""


def test_a_wrapper_is_never_the_origin_or_the_subject_of_a_rule_and_can_be_taken_off(suite):
    suite.file("conftest.py", CONFTEST)
    outcome = suite("""
        POOL, RELEASE = ThreadPoolExecutor(1), threading.Event()

        def render():
            RELEASE.wait()

        def test_thread():
            leak()

        def test_job():
            POOL.submit(render)  # origin

        def test_process():
            KEPT.append(subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE))  # origin

        def test_taken_off():
            RELEASE.set()
            for cls, name in (threading.Thread, "start"), (ThreadPoolExecutor, "submit"):
                assert type(vars(cls)[name]).__name__ == "Proxy"
                setattr(cls, name, vars(cls)[name].__wrapped__)
            leak()

        def test_our_patch_is_taken_off():
            logging.LogRecord.__init__ = logging.LogRecord.__init__.__wrapped__
    """)
    outcome.assert_blames(
        ("thread", "test_thread"), ("job", "test_job"), ("process", "test_process"), ("thread", "test_taken_off")
    )
    assert [each["allow"] for each in outcome.errors[:3]] == [
        "kind=thread target=threading.Event.wait started_by=test_it.leak",
        "kind=job target=test_it.render",
        "kind=process target=python started_by=test_it.test_process",
    ]
    [unchecked] = outcome.report["unchecked"]
    assert "took our patch off LogRecord.__init__" in unchecked["reason"]
