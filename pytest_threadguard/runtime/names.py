"""Names for the user's objects, found without running their code where possible."""

import functools
import reprlib
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType, ModuleType
from typing import Any

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 100


def dotted_name(function: Any) -> str:
    """Return `module.qualified.name` of a class, a coroutine or anything callable."""
    kind = type(function)
    if kind is MethodType:
        return dotted_name(function.__func__)
    if issubclass(kind, functools.partial):
        return call_name(function.func, function.args)
    if kind is FunctionType or issubclass(kind, type) or is_cython_function(function):
        return f"{function.__module__}.{function.__qualname__}"
    if kind is CoroutineType and (frame := function.cr_frame) is not None:
        return f"{frame.f_globals.get('__name__')}.{function.__qualname__}"
    if kind is BuiltinFunctionType or kind.__name__ == "builtin_method":
        holder = function.__self__
        if holder is None or type(holder) is ModuleType:
            return f"{function.__module__ or 'builtins'}.{function.__name__}"
        return f"{dotted_name(type(holder))}.{function.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def is_cython_function(function: object) -> bool:
    """Each version of Cython has a type of its own for them."""
    return type(function).__name__ in ("cython_function_or_method", "fused_cython_function")


def call_name(function: object, arguments: object) -> str:
    """Like dotted_name, but sees through `Context.run(function)`."""
    name = dotted_name(function)
    if name.endswith("contextvars.Context.run") and isinstance(arguments, tuple | list) and arguments:
        return dotted_name(arguments[0])
    return name


def code_of(function: Any) -> object:
    """The code object behind a function, through methods, partials and decorators."""
    for _ in range(20):
        kind = type(function)
        if kind is MethodType:
            function = function.__func__
        elif issubclass(kind, functools.partial):
            function = function.func
        elif kind is not FunctionType:
            return None
        elif "__wrapped__" in vars(function):
            function = function.__wrapped__
        else:
            return function.__code__
    return None


def safe_repr(obj: object) -> str:
    try:
        return _repr.repr(obj)
    except Exception:
        return f"<{type(obj).__qualname__}>"


def describe_error(error: object, type_name: str = "") -> str:
    """This runs the error's `__str__`. `type_name` is for an object that stands for an error."""
    type_name = type_name or type(error).__name__
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type_name}: {text}" if text else type_name
