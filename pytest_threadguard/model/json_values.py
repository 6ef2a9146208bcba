"""Turn our records into JSON values and back. A record's annotations say what each of its fields must be."""

import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin, get_type_hints

from .parsing import BadValue

Reader = Callable[[Any], Any]
"""It raises ValueError, with the place and the problem, for a value that does not fit."""


def parse_document(text: str | bytes, noun: str, newest_format: int, read_object: Reader | None = None) -> Any:
    """Return the content of a baseline or report. The message of a BadValue goes on from the file's name."""
    try:
        document = json.loads(text, object_hook=read_object)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at line {error.lineno} ({error.msg})" if error.doc.strip() else "empty"
    except UnicodeDecodeError as error:
        problem = f"not UTF-8 text (byte {error.start})"
    except ValueError:
        problem = "JSON with a number of thousands of digits"
    except RecursionError:
        problem = "JSON with too deep a nesting"
    else:
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is not int or version < 1:
            raise BadValue(f'is corrupt or not {noun}: it has no "format" number, such as 1.')
        if version > newest_format:
            raise BadValue(f"has a newer format than this release reads ({newest_format}). Upgrade pytest-threadguard.")
        return document
    raise BadValue(f"is corrupt or not {noun}: it is {problem}.")


def plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: plain(each) for name, each in zip(value._fields, value, strict=True)}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    if hasattr(value, "__dataclass_fields__"):
        return {name: plain(each) for name, each in vars(value).items()}
    return value.value if isinstance(value, enum.Enum) else value


@functools.cache
def reader(kind: Any) -> Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        read = reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is Literal:
        return functools.partial(_one_of, arguments)
    if origin is not None:
        length = len(arguments) if origin is tuple and ... not in arguments else None
        return functools.partial(_sequence, tuple if origin is tuple else list, reader(arguments[0]), length)
    if kind in (str, int, bool):
        return functools.partial(_exactly, kind)
    if issubclass(kind, enum.Enum):
        return kind  # type: ignore[no-any-return]
    readers = {name: reader(each) for name, each in get_type_hints(kind).items()}
    if dataclasses.is_dataclass(kind):
        optional = {each.name for each in dataclasses.fields(kind) if each.default is not dataclasses.MISSING}
    else:
        optional = kind._field_defaults.keys()
    return functools.partial(_record, kind, readers, optional)


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} has the wrong type")
    return sys.intern(value) if type(value) is str else value  # Findings of one cause repeat their text.


def _one_of(allowed: tuple[str, ...], value: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"{value!r:.40} is none of {', '.join(allowed)}")
    return value


def _sequence(kind: type, read: Reader, length: int | None, items: Any) -> Any:
    if type(items) is not list or length not in (None, len(items)):
        raise ValueError(f"a list {f'of {length} ' if length else ''}is expected")
    done = []
    try:
        for item in items:
            done.append(read(item))
    except ValueError as error:
        raise ValueError(f"item {len(done) + 1}: {error}") from None
    return kind(done)


def _record(kind: type, readers: dict[str, Reader], optional: set[str], fields: Any) -> Any:
    """The record may be built already. Fields of a later release are passed over."""
    if type(fields) is kind:
        return fields
    _exactly(dict, fields)
    values = {}
    for name, read in readers.items():
        if name in fields:
            try:
                values[name] = read(fields[name])
            except ValueError as error:
                raise ValueError(f'in "{name}", {error}') from None
        elif name not in optional:
            raise ValueError(f"{name!r} is missing")
    return kind(**values)
