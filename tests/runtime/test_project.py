import pytest

from pytest_threadguard.runtime.stacks import Stacks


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
    stacks = Stacks(str(tmp_path / "root"))
    assert stacks.is_users(str(installed)) is (shown is not None)
    assert stacks.display_path(str(installed)) == (shown or "shop/cart.py")
