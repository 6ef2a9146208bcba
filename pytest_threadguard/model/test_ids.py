"""The names that pytest gives to tests and fixtures."""

MADE_FOR_SETUP_METHODS = ("_xunit_", "_unittest_")
"""The fixtures that pytest defines itself, for setUpClass, setup_module and their like, begin so."""


def without_parameters(nodeid: str) -> str:
    path, separator, name = nodeid.partition("::")
    # pytest-xdist appends "@group" under --dist=loadgroup.
    return path + separator + name.partition("[")[0].partition("@")[0]
