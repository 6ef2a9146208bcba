"""Tell from its file, without importing it, that a test or fixture is no longer defined. In doubt, it still is."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..introspection.source import parse

_MAKES_NAMES = r"import \*|\b(globals|locals|vars|setattr|exec)\(|\bscenarios\("
_MADE_BY_PYTEST = r"_(?:xunit|unittest)_(?:setup_(?:module|function)_fixture_.*|.*?_fixture_(?:.*\.)?(.*))"
_Name = tuple[str, ...]
"""A name in a module or in a class, after those of the classes around it."""


class Definitions:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sources: dict[str, str | None] = {}
        self._trees: dict[str, ast.Module | None] = {}
        self._names: dict[str, set[_Name]] = {}

    def may_define(self, file: str, name: Sequence[str]) -> bool:
        """Tell whether the file has a statement for `name`, though it may run only on other machines."""
        if file not in self._names:
            tree = self._tree(file)
            self._names[file] = set(_bound_names(tree, ())) if tree else set()
        return not self._names[file].isdisjoint({tuple(name), (*name[:-1], "*")})

    def lacks(self, owner: str, defined_as: str = "") -> bool:
        """`owner` is `file::name` or `file::Class::name`. `defined_as` is the qualified name of its function."""
        file, function = owner.partition("::")[0], defined_as.partition("<")[0].rstrip(".")
        if function and self._tree(file) and not self.may_define(file, function.split(".")):
            return True
        return self._lacks_name(owner)

    def _lacks_name(self, owner: str) -> bool:
        file, *names = owner.split("::")
        source = self._source(file) if file and names else ""
        if source is None:
            return True
        if not source or re.search(_MAKES_NAMES, source):
            return False
        if made := re.fullmatch(_MADE_BY_PYTEST, names[0]):
            names = [made[1] or ""]
        if names[0].isidentifier() and not re.search(rf"\b{names[0]}\b", source):
            return True
        tree = self._tree(file) if len(names) == 2 else None
        cls = {node.name: node for node in (tree.body if tree else ()) if isinstance(node, ast.ClassDef)}.get(names[0])
        if cls is None or cls.keywords or cls.decorator_list or self.may_define(file, names):
            return False
        inherits = any(not ast.unparse(base).endswith(("unittest.TestCase", "object")) for base in cls.bases)
        return not inherits and not re.search(rf"\b{re.escape(names[1])}\b", ast.unparse(cls))

    def _source(self, file: str) -> str | None:
        """Return its text, which is empty if it tells nothing, or None if there is no such file."""
        if file not in self._sources:
            # A plugin's fixture is named from the folder that it is installed in.
            folders = [self._root, *(Path(each) for each in sys.path if str(each).endswith("-packages"))]
            path = next((folder / file for folder in folders if os.path.exists(folder / file)), None)
            try:
                source = "\n" + path.read_text("utf-8-sig", "replace") if path and file.endswith(".py") else ""
                self._sources[file] = source if path else None
            except OSError:
                self._sources[file] = ""
        return self._sources[file]

    def _tree(self, file: str) -> ast.Module | None:
        if file not in self._trees:
            source = self._source(file)
            self._trees[file] = parse(source) if source else None
        return self._trees[file]


def _bound_names(parent: ast.AST, scope: _Name, is_conditional: bool = False) -> Iterator[_Name]:
    """A conditional statement that can make any name counts as "*". Whatever the others make gets collected."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield *scope, node.name
        elif isinstance(node, ast.ClassDef):
            yield *scope, node.name
            yield from _bound_names(node, (*scope, node.name))
        elif isinstance(node, ast.alias):
            if node.name != "*" or is_conditional:
                yield *scope, node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield *scope, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield *scope, *ast.unparse(node).split(".")
        else:
            if is_conditional and isinstance(node, ast.Call) and re.match(_MAKES_NAMES, ast.unparse(node)):
                yield *scope, "*"
            branches = isinstance(node, ast.If | ast.Try | ast.Match | ast.For | ast.With)
            yield from _bound_names(node, scope, is_conditional or branches)
