import os
import time

import pytest

from stdiobox.processes.root import litter

OTHER_UID = {os.geteuid() + 1}


@pytest.fixture
def shared(tmp_path, monkeypatch):
    (top := tmp_path / "shared").mkdir()
    top.chmod(0o1777)
    monkeypatch.setattr(litter, "SHARED_DIRECTORIES", [str(top)])
    monkeypatch.setattr(litter, "_mount_points", lambda local: [])
    for name, mode in (("closed", 0o755), ("closed/leaf", 0o755), ("closed/open", 0o733), ("private", 0o700)):
        (top / name).mkdir()
        (top / name).chmod(mode)
    return top


@pytest.fixture
def looked(monkeypatch):
    """By the name of each directory that was listed: whether its entries were examined too."""
    seen, look = {}, litter._look

    def spy(path, uids, since):
        seen[os.path.basename(path)] = uids is not None
        return look(path, uids, since)

    monkeypatch.setattr(litter, "_look", spy)
    return seen


def test_only_open_directories_are_examined_and_only_those_that_changed(shared, looked):
    assert litter.find(OTHER_UID) == {}
    counts_links = (shared / "closed/leaf").stat().st_nlink == 2
    assert looked == {"shared": True, "closed": False, "open": True} | (
        {} if counts_links else {"leaf": False}
    )
    looked.clear()
    litter.find(OTHER_UID, since=time.time() + 60)
    assert looked and not any(looked.values())


def test_the_topmost_paths_are_found_and_no_link_is_followed(shared, looked):
    (shared / "link").symlink_to("/")
    assert set(litter.find({os.geteuid()})) == {str(shared / name) for name in ("closed", "private", "link")}
    litter.find(OTHER_UID)
    assert "link" not in looked
