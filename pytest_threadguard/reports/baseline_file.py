"""Write the baseline without losing what another run has written meanwhile."""

from pathlib import Path

from ..model import baseline
from ..model.parsing import BadValue
from ..runtime import files


def update_baseline(path: Path, update: baseline.Update) -> str:
    """Gives a line about the change."""
    try:
        with files.one_writer(path):
            before = baseline.load(path) if path.exists() else {}
            after = update.applied_to(before)
            files.write_whole(path, baseline.render(after))
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}.") from None
    added, removed = len(after.keys() - before.keys()), len(before.keys() - after.keys())
    recounted = sum(before.get(entry, count) != count for entry, count in after.items())
    counts = f"{len(after)} in all, {added} added, {removed} removed"
    return f"baseline written to {path}: {counts}" + (f", {recounted} with a new count" if recounted else "")
