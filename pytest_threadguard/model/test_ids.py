"""The parts of a test's id."""


def without_parameters(nodeid: str) -> str:
    path, separator, name = nodeid.partition("::")
    # pytest-xdist appends "@group" under --dist=loadgroup.
    return path + separator + name.partition("[")[0].partition("@")[0]
