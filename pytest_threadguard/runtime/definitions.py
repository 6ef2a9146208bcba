"""Tell from its file, without importing it, that a test or fixture is no longer defined. In doubt, it still is."""

import ast
import os
import re
import sys
import warnings
from pathlib import Path

_MAKES_NAMES = r"import \*|\b(globals|locals|vars|setattr|exec)\(|\bscenarios\("
_MADE_BY_PYTEST = r"_(?:xunit|unittest)_(?:setup_(?:module|function)_fixture_.*|.*?_fixture_(?:.*\.)?(.*))"


class Definitions:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sources: dict[str, str | None] = {}
        self._classes: dict[str, dict[str, ast.ClassDef]] = {}

    def lacks(self, owner: str) -> bool:
        """`owner` is `file::name` or `file::Class::name`."""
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
        cls = self._classes_of(file, source).get(names[0]) if len(names) == 2 else None
        if cls is None or cls.keywords or cls.decorator_list:
            return False
        inherits = any(not ast.unparse(base).endswith(("unittest.TestCase", "object")) for base in cls.bases)
        return not inherits and not re.search(rf"\b{re.escape(names[1])}\b", ast.unparse(cls))

    def _source(self, file: str) -> str | None:
        """None if there is no such file, and empty if it tells nothing."""
        if file not in self._sources:
            # A plugin's fixture is named from the folder that it is installed in.
            folders = [self._root, *(Path(each) for each in sys.path if str(each).endswith("-packages"))]
            path = next((folder / file for folder in folders if os.path.exists(folder / file)), None)
            try:
                source = "\n" + path.read_text("utf-8", "replace") if path and file.endswith(".py") else ""
                self._sources[file] = source if path else None
            except OSError:
                self._sources[file] = ""
        return self._sources[file]

    def _classes_of(self, file: str, source: str) -> dict[str, ast.ClassDef]:
        if file not in self._classes:
            try:
                with warnings.catch_warnings(action="ignore"):
                    body = ast.parse(source).body
            except (SyntaxError, ValueError):
                body = []
            self._classes[file] = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        return self._classes[file]
