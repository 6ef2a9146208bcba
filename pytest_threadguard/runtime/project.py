"""Tell the user's code from that of libraries, also where tox or pip has installed the project beside them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Any

from . import known_code
from .real import Real, read_file

_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_SOURCE_FOLDERS = ("src", "lib", "python", "source")
_NAME = rb"""(?m)^\s*name\s*=\s*["']?([\w.-]+)"""
_MOST_FOLDERS = 200
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_IGNORES_CASE = os.name == "nt"


def _fold(path: str) -> str:
    """On Windows one file has many spellings: an editor starts pytest in c:, where a shell says C:."""
    return path.lower().replace("/", "\\") if _IGNORES_CASE else path


def _is_in(file: str, folder: str) -> bool:
    return _fold(file[: len(folder)]) == _fold(folder)


def portable_path(path: str) -> str:
    """With forward slashes and a capital drive letter, as rules and reports have it."""
    return (path[0].upper() + path[1:] if path[1:2] == ":" else path).replace(os.sep, "/")


class UsersCode:
    def __init__(self, root: str) -> None:
        self.aliases: dict[str, Any] = {}
        """This has the excerpt that a made-up file name stands for. A runner may use one name for each in turn."""
        self._root = root.rstrip(os.sep) + os.sep
        self._project = Project(root)

    def is_users(self, file: str) -> bool:
        if file.startswith("<"):
            return file in self.aliases
        if _is_in(file, _PACKAGE):
            return False
        if self.inside_install(file) is not None:
            return self.source_of(file) is not None
        if self._is_in_checkout(file):
            return True
        return not _is_in(file, _STANDARD_LIBRARY) or _fold(self._root) == _fold(_STANDARD_LIBRARY)

    def _is_in_checkout(self, file: str) -> bool:
        return _is_in(file, self._root) and not _is_in(_STANDARD_LIBRARY, self._root)

    def inside_install(self, file: str) -> str | None:
        """Its path from site-packages. A rootdir may itself be in there."""
        if self._is_in_checkout(file):
            file = file[len(self._root) - 1 :]
        return next((file.rpartition(folder)[2] for folder in INSTALLED if folder in file), None)

    def source_of(self, file: str) -> str | None:
        """For an installed file of the project under test: its place in the checkout."""
        inside = self.inside_install(file)
        if inside is None or inside.partition(os.sep)[0] in known_code.TESTING_PACKAGES:
            return None
        return self._project.source_of(file, inside)

    def display_path(self, file: str) -> str:
        """Relative to the rootdir for the user's files, and to the install folder for others."""
        if file.startswith("<"):
            return self.display_path(self.aliases[file].file) if file in self.aliases else file
        file = self.source_of(file) or file
        if not self.is_users(file):
            for folder in INSTALLED:
                file = file.rpartition(folder)[2]
            file = file[len(_STANDARD_LIBRARY) :] if _is_in(file, _STANDARD_LIBRARY) else file
        elif _is_in(file, self._root):
            file = os.path.normpath(file[len(self._root) :])
        elif os.path.isabs(file) and _fold(os.path.splitdrive(file)[0]) == _fold(os.path.splitdrive(self._root)[0]):
            file = os.path.relpath(file, self._root)
        return portable_path(file)


class Project:
    """An installed file is the project's if the checkout has the same one, or its package has the project's name."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._sources: dict[str, str | None] = {}

    def source_of(self, file: str, inside_install: str) -> str | None:
        """Where the checkout has that file, or would. None for a library's."""
        if file not in self._sources:
            self._sources[file] = self._find(file, inside_install)
        return self._sources[file]

    def _find(self, file: str, inside_install: str) -> str | None:
        top = inside_install.partition(os.sep)[0]
        folders, names = self._layout
        is_named = top.removesuffix(".py").lower() in names
        for folder in folders.get(os.path.normcase(top), ()):
            source = read_file(path := os.path.join(folder, inside_install))
            if source is not None and (is_named or (source and source == read_file(file))):
                return path
        return os.path.join(self._root, inside_install) if is_named else None

    @functools.cached_property
    def _layout(self) -> tuple[dict[str, list[str]], set[str]]:
        """By name, the folders that have such a package; and the names of the checkout's projects."""
        folders: dict[str, list[str]] = {}
        names = set()
        for project in self._projects():
            entries = _entries(project)
            for folder in (*(os.path.join(project, each) for each in _SOURCE_FOLDERS if each in entries), project):
                for entry in _entries(folder):
                    folders.setdefault(os.path.normcase(entry), []).append(folder)
            texts = (read_file(os.path.join(project, each)) or b"" for each in _PROJECT_FILES if each in entries)
            if project == self._root and (name := next(filter(None, (re.search(_NAME, t) for t in texts)), None)):
                names.add(name[1].decode().lower().replace("-", "_"))
        return folders, names

    def _projects(self) -> list[str]:
        """The rootdir, then any project just above it or up to two folders below, as in a monorepo."""
        below = [os.path.join(self._root, each) for each in _entries(self._root) if "." not in each]
        below += [os.path.join(up, each) for up in below[:_MOST_FOLDERS] for each in _entries(up) if "." not in each]
        nearby = [os.path.dirname(self._root), *below[:_MOST_FOLDERS]]
        return [self._root, *(each for each in nearby if not set(_entries(each)).isdisjoint(_PROJECT_FILES))]


def _entries(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(Real.listdir(folder))
    return []
