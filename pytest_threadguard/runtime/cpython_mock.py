"""The private names of `mock.patch`. tests/detectors/test_crossed_patches.py fails if one changes."""

from typing import Any, NamedTuple


class PatchChange(NamedTuple):
    target: Any
    attribute: str
    """It is empty for `patch.dict`."""
    saved: dict[Any, object]
    """The patch will put these values back. They go by attribute or key, as the new ones do."""
    new: dict[Any, object]


def _change_of_attribute(patch: object, entered_as: Any) -> PatchChange | None:
    """Return None if another thread has undone the same patch already."""
    fields = vars(patch).copy()
    if "target" not in fields or "temp_original" not in fields:
        return None
    # patch.multiple sets a name, and returns a dict of the mocks that it made.
    attribute, name = fields["attribute"], fields.get("attribute_name")
    mock = entered_as if name is None else entered_as.get(name, fields["new"])
    return PatchChange(fields["target"], attribute, {attribute: fields["temp_original"]}, {attribute: mock})


def _change_of_mapping(patch: object, entered_as: Any) -> PatchChange:
    fields = vars(patch)
    return PatchChange(fields["in_dict"], "", fields["_original"], fields["values"])


MOCK_PATCHES = (
    ("_patch", "__enter__", "__exit__", _change_of_attribute),
    ("_patch_dict", "_patch_dict", "_unpatch_dict", _change_of_mapping),
)
"""Each class has a method that applies a patch and one that undoes it. The function reads what the first has done."""
