import pytest

from pytest_threadguard.baseline.definitions import Definitions

SOURCE = """
from base import Base, test_imported
def test_here(): pass
class TestPlain:
    def test_own(self): pass
class TestHeir(Base): pass
"""


@pytest.mark.parametrize(
    ("owner", "is_gone"),
    [
        ("test_a.py::test_here", False),
        ("test_a.py::test_imported", False),
        ("test_a.py::test_her", True),
        ("test_a.py::TestPlain::test_own", False),
        ("test_a.py::TestPlain::test_here", True),
        ("test_a.py::TestHeir::test_inherited", False),
        ("test_a.py::TestGone::test_own", True),
        ("test_a.py::_xunit_setup_class_fixture_TestPlain", False),
        ("test_a.py::_unittest_setUpClass_fixture_TestGone", True),
        ("test_a.py::_xunit_setup_module_fixture_test_a", False),
        ("test_star.py::test_any", False),
        ("cases.yaml::any", False),
        ("unreadable.py::any", False),
        ("_pytest/tmpdir.py::tmp_path", False),
        ("session", False),
        ("test_gone.py::test_here", True),
        pytest.param("a" * 5000 + ".py::test_a", True, id="absurd"),
    ],
)
def test_an_owner_is_gone_only_if_its_file_shows_it(tmp_path, owner, is_gone):
    (tmp_path / "test_a.py").write_text(SOURCE)
    (tmp_path / "test_star.py").write_text("from base import *")
    (tmp_path / "unreadable.py").mkdir()
    (tmp_path / "cases.yaml").write_text("- other")
    assert Definitions(tmp_path).lacks(owner) is is_gone


@pytest.mark.parametrize(
    ("source", "is_defined"),
    [
        ("try:\n import x\nexcept ImportError: pass\nelse:\n async def test_a(): pass", True),
        ("if X:\n from base import other as test_a", True),
        ("if X:\n test_a = make()", True),
        ("if X:\n from base import *", True),
        ("for name in found():\n globals()[name] = make(name)", True),
        ("from base import *", False),
        ("# test_a\ndef test_b():\n def test_a(): pass", False),
        ("class T:\n def test_a(self): pass", False),
    ],
)
def test_what_another_machine_may_define(tmp_path, source, is_defined):
    (tmp_path / "test_a.py").write_text(source)
    assert Definitions(tmp_path).may_define("test_a.py", ["test_a"]) is is_defined


def test_a_method_may_be_assigned_to_its_class(tmp_path):
    (tmp_path / "test_a.py").write_text("class T: pass\nif X:\n T.test_a = make()")
    assert Definitions(tmp_path).may_define("test_a.py", ["T", "test_a"])
