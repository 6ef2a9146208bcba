import ast
import gc

from pytest_threadguard.introspection.source import parse


def test_no_finalizer_runs_inside_a_parse():
    class ParsesWhenCollected:
        def __del__(self):
            ast.parse("x = 1")

    gc.collect()
    garbage = ParsesWhenCollected()
    garbage.cycle = garbage
    del garbage
    assert len(parse("x = [1, 2]\n" * 2000).body) == 2000
    assert gc.isenabled()
