"""An editor saves on a threading.Timer, a minute after an edit."""

import threading


class BrokenEditor:
    def edit(self, text):
        self.text = text
        self._autosave = threading.Timer(60, self.save)
        self._autosave.daemon = True
        self._autosave.start()

    def save(self):
        self.saved = self.text

    def close(self):
        self.save()


class FixedEditor(BrokenEditor):
    def close(self):
        self._autosave.cancel()
        self._autosave.join()
        self.save()


def test_broken_editor():
    editor = BrokenEditor()
    editor.edit("draft")
    editor.close()
    assert editor.saved == "draft"


def test_fixed_editor():
    editor = FixedEditor()
    editor.edit("draft")
    editor.close()
    assert editor.saved == "draft"
