import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SCRIPT = """
import gc, os, sys, weakref
from pytest_threadguard.runtime import forks

def fork():
    heard.clear()
    if (pid := os.fork()) == 0:
        print("child", *heard, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
    print("parent", *heard, flush=True)

heard = []
listener = forks.ForkListener(
    lambda: heard.append(sys._getframe(2).f_code.co_name), lambda: heard.append("stays"), lambda: heard.append("goes")
)
forks.add(listener)
forks.add(forks.ForkListener())
fork()
forks.remove(listener)
forks.remove(listener)
fork()

forks.remove(forks.ForkListener())
function = weakref.ref(forks.add)
del listener, forks, sys.modules["pytest_threadguard.runtime.forks"], sys.modules["pytest_threadguard.runtime"].forks
gc.collect()
print("kept" if function() else "freed")
"""


def test_a_listener_hears_of_forks_until_it_is_removed_and_the_hook_keeps_no_globals():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["child fork goes", "parent fork stays", "child", "parent", "freed"]
