import os
import sys

import pytest

from pytest_threadguard.introspection.stacks import Stacks
from pytest_threadguard.model.rules import Rule
from pytest_threadguard.recorder.code_info import CodeTable
from pytest_threadguard.runtime.project import UsersCode, portable_path


@pytest.mark.parametrize(
    ("checkout", "shown"),
    [
        ({"src/shop/cart.py": "same"}, "src/shop/cart.py"),
        ({"shop/cart.py": "same"}, "shop/cart.py"),
        ({"libs/shop/pyproject.toml": "", "libs/shop/src/shop/cart.py": "same"}, "libs/shop/src/shop/cart.py"),
        ({"pyproject.toml": "[project]\nname = 'Shop'", "src/shop/cart.py": "edited since"}, "src/shop/cart.py"),
        ({"setup.cfg": "[metadata]\nname = shop"}, "shop/cart.py"),
        ({"shop/cart.py": "another package of that name"}, None),
        ({"vendored/shop/cart.py": "same"}, None),
    ],
)
@pytest.mark.parametrize("environment", ["root/.tox/py311", "elsewhere"])
def test_an_installed_file_is_the_users_if_it_is_the_projects(tmp_path, checkout, shown, environment):
    installed = tmp_path / environment / "site-packages/shop/cart.py"
    for file, text in {
        installed: "same",
        **{tmp_path / "root" / name: text for name, text in checkout.items()},
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    stacks = UsersCode(str(tmp_path / "root"))
    assert stacks.is_users(str(installed)) is (shown is not None)
    assert stacks.display_path(str(installed)) == (shown or "shop/cart.py")


@pytest.mark.skipif(os.name != "nt", reason="only Windows has drive letters")
@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_paths_compare_without_regard_to_case(tmp_path, spell):
    stacks = UsersCode(spell(str(tmp_path)))
    assert stacks.display_path(str(tmp_path / "Shop/cart.py")) == "Shop/cart.py"
    assert stacks.display_path(str(tmp_path.parent / "cart.py")) == "../cart.py"
    assert stacks.display_path(spell(r"q:\cart.py")) == "Q:/" + spell("cart.py")
    assert stacks.display_path(spell(os.__file__)) == spell("os.py")
    assert not stacks.is_users(spell(os.__file__))
    assert not stacks.is_users(spell(sys.modules[UsersCode.__module__].__file__))


@pytest.mark.parametrize("pattern", [r"q:\shop\*", "Q:/shop/*"])
def test_a_rules_drive_letter_has_no_case(pattern):
    assert Rule.parse(f"started_by={pattern}", ()).matches({"started_by": [portable_path("q:/shop/cart.py")]})


def test_a_rule_may_name_an_installed_project_by_its_path_in_site_packages(tmp_path):
    source = "import sys\nframe = sys._getframe()"
    for file in (installed := tmp_path / "site-packages/shop/cart.py"), tmp_path / "root/shop/cart.py":
        file.parent.mkdir(parents=True)
        file.write_text(source)
    exec(compile(source, str(installed), "exec"), namespace := {"__name__": "shop.cart"})
    stacks = Stacks(CodeTable(str(tmp_path / "root")))
    assert stacks.starters([(stacks.of(namespace["frame"]), 0)])[-1] == "shop/cart.py"
