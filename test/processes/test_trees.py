import os

from stdiobox.processes.root import trees


def test_links_are_removed_and_never_followed(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").write_text("still here")
    (doomed := tmp_path / "doomed/inner").mkdir(parents=True)
    (doomed / "link").symlink_to(kept)
    (tmp_path / "link").symlink_to(kept)
    trees.remove(tmp_path / "doomed")
    trees.remove(tmp_path / "link")
    trees.remove(tmp_path / "absent")
    assert os.listdir(tmp_path) == ["kept"] and (kept / "file").read_text() == "still here"


def test_a_tree_deeper_than_any_path_with_locked_directories_is_removed(tmp_path):
    fd = os.open(tmp_path, os.O_RDONLY)
    for _ in range(1200):
        os.mkdir("deeper", dir_fd=fd)
        inner = os.open("deeper", os.O_RDONLY, dir_fd=fd)
        os.fchmod(fd, 0)
        os.close(fd)
        fd = inner
    os.close(fd)
    trees.empty(tmp_path)
    assert os.listdir(tmp_path) == []
