"""The one reader of syntax trees."""

import ast
import functools
import sys
import warnings

from pytest_threadguard.introspection import source


def here():
    frame = sys._getframe(1)
    return source.nodes_around(frame.f_code, frame.f_lasti)


def test_the_nodes_lead_from_the_function_to_the_call():
    @functools.cache
    def decorated(flag):
        if flag:
            return [None, flag and here()][1]
        return None

    kinds = [type(node) for node in decorated(True)]
    assert kinds == [ast.FunctionDef, ast.If, ast.Return, ast.Subscript, ast.List, ast.BoolOp, ast.Call]
    in_a_lambda = (lambda: here())()
    assert [type(node) for node in in_a_lambda] == [ast.Lambda, ast.Call]


def test_code_without_source_has_no_nodes():
    assert eval("(lambda: here())()") == []


def test_parsing_neither_warns_nor_raises():
    with warnings.catch_warnings(action="error"):
        assert source.parse(r"'\d'") is not None
    assert source.parse("def") is None


def test_without_columns_the_nodes_lead_to_the_statement(monkeypatch):
    position = source._position
    monkeypatch.setattr(source, "_position", lambda *place: (*position(*place)[:2], None, None))

    def function():
        return [here()]

    assert [type(node) for node in function()[0]] == [ast.FunctionDef, ast.Return]
