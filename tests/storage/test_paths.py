import os

import pytest

import feedline as fl
from feedline.storage.paths import files_below
from tests.support import put


def test_an_unreadable_folder_is_refused_unless_it_is_the_volumes_own(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):  # Permissions would not stop root.
        if os.path.basename(path) in ("lost+found", "locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    put(tmp_path / "a" / "x.txt", b"x")
    (tmp_path / "lost+found").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert files_below(tmp_path) == [tmp_path / "a" / "x.txt"]
    assert files_below(tmp_path / "missing") == []
    (tmp_path / "a" / "locked").mkdir()
    with pytest.raises(fl.UsageError, match=r"locked cannot be read \(Permission denied\)"):
        files_below(tmp_path)
