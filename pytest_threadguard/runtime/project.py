"""Recognise the project under test where tox or pip has installed it beside the libraries."""

import contextlib
import functools
import os
import re

from .real import Real, read_file

_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_SOURCE_FOLDERS = ("src", "lib", "python", "source")
_NAME = rb"""(?m)^\s*name\s*=\s*["']?([\w.-]+)"""
_MOST_FOLDERS = 200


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
