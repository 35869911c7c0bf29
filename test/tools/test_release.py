import shutil
import subprocess

import pytest

from tools import pin_digest, tag_release
from tools.release_files import REPOSITORY, manifests, released_image

NAME = "registry.example/acme/stdio-box"
DIGEST = "sha256:" + "a" * 64
RELEASE = f"{NAME}:1.2.0@{DIGEST}"
PLACEHOLDER = "registry.example/unset/stdio-box:0.0.0@sha256:" + "0" * 64
EARLIER = f"{NAME}:1.1.0@sha256:" + "b" * 64
FOREIGN = "registry.example/other/server:3.0.0@sha256:" + "c" * 64


def manifest(name, image, version="0.1.0"):
    return (
        f"# Grüße\nname: {name}\nversion: {version}\n"
        f"containers:\n  sidecar: {{image: '{PLACEHOLDER}'}}\n  mcp:\n    image: \"{image}\"  # pinned\n"
    )


def add_package(root, name, text):
    path = root / "providers" / name / "keystone-service.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=root, text=True).strip()


def commit(root):
    git(root, "add", ".")
    git(root, "commit", "-qm", "change")
    return git(root, "rev-parse", "HEAD")


def pin(root, image=RELEASE):
    return pin_digest.main([image, "--root", str(root)])


def tag(root, digest=DIGEST):
    return tag_release.main([digest, "--root", str(root)])


@pytest.fixture
def root(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "1.2.0"\n')
    (tmp_path / "IMAGE").write_text("# nothing yet\n")
    return tmp_path


@pytest.fixture
def merged(root):
    add_package(root, "wiki", manifest("wiki", PLACEHOLDER))
    add_package(root, "foreign", manifest("foreign", FOREIGN))
    pin(root)
    git(root, "init", "-q")
    commit(root)
    return root


def test_new_and_released_packages_are_pinned_and_a_foreign_image_is_kept(root, capsys):
    images = {"new": PLACEHOLDER, "old": EARLIER, "foreign": FOREIGN}
    paths = {name: add_package(root, name, manifest(name, image)) for name, image in images.items()}

    assert pin(root) == 0

    assert (root / "IMAGE").read_text() == RELEASE + "\n"
    assert paths["new"].read_text() == manifest("new", RELEASE)
    assert paths["old"].read_text() == manifest("old", RELEASE)
    assert paths["foreign"].read_text() == manifest("foreign", FOREIGN)
    description = capsys.readouterr().out
    assert "| new | 0.1.0 | pinned |" in description
    assert "| foreign | 0.1.0 | keeps" in description


def test_packages_follow_the_image_to_a_new_name(root):
    moved_from = "registry.example/before/box:1.1.0@sha256:" + "d" * 64
    (root / "IMAGE").write_text(moved_from + "\n")
    path = add_package(root, "wiki", manifest("wiki", moved_from))
    assert pin(root) == 0
    assert path.read_text() == manifest("wiki", RELEASE)


def test_a_manifest_saved_on_windows_keeps_its_bom_and_line_ends(root):
    def on_windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    path = add_package(root, "wiki", on_windows(manifest("wiki", PLACEHOLDER)))
    assert pin(root) == 0
    assert path.read_bytes().decode() == on_windows(manifest("wiki", RELEASE))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (f"{NAME}:1.2.0", "@sha256:<64 hex digits>"),
        (RELEASE.replace("acme", "Acme"), "lower case"),
        (RELEASE.replace("1.2.0", "1.3.0"), "must be tagged 1.2.0"),
        (f"{NAME}:1.2.0@sha256:" + "0" * 64, "placeholder"),
    ],
)
def test_a_reference_that_is_not_this_release_is_refused(root, capsys, image, cause):
    assert pin(root, image) == 1
    assert cause in capsys.readouterr().err
    assert released_image(root) is None


@pytest.mark.parametrize("broken", ["name: [", "", "name: z\nversion: 1.0.0\ncontainers: {}\n"])
def test_one_broken_manifest_leaves_every_file_as_it_was(root, capsys, broken):
    good = add_package(root, "a", manifest("a", PLACEHOLDER))
    bad = add_package(root, "z", broken)
    assert pin(root) == 1
    assert str(bad) in capsys.readouterr().err
    assert good.read_text() == manifest("a", PLACEHOLDER)
    assert released_image(root) is None


def test_every_manifest_of_this_repository_follows_a_release(root):
    shutil.copy(REPOSITORY / "IMAGE", root)
    shutil.copytree(REPOSITORY / "providers", root / "providers")
    assert pin(root) == 0
    assert {each.image.text for each in manifests(root)} == {RELEASE}


def test_the_release_and_the_packages_on_its_image_are_tagged(merged, capsys):
    capsys.readouterr()
    assert tag(merged) == 0
    assert git(merged, "tag").split() == ["v1.2.0", "wiki/v0.1.0"]
    notes = capsys.readouterr().out
    assert RELEASE in notes
    assert "wiki/v0.1.0" in notes


def test_a_digest_that_the_registry_does_not_have_is_not_tagged(merged, capsys):
    assert tag(merged, "sha256:" + "e" * 64) == 1
    assert "the registry has" in capsys.readouterr().err
    assert git(merged, "tag") == ""


def test_an_existing_tag_stays_where_it_is(merged):
    tag(merged)
    first = git(merged, "rev-parse", "HEAD")
    add_package(merged, "later", manifest("later", RELEASE))
    second = commit(merged)

    assert tag(merged) == 0
    assert git(merged, "rev-parse", "v1.2.0", "wiki/v0.1.0", "later/v0.1.0").split() == [first, first, second]


def test_a_tagged_version_with_other_contents_stops_all_tagging(merged, capsys):
    tag(merged)
    (merged / "providers/wiki/provider.yaml").write_text("changed")
    add_package(merged, "later", manifest("later", RELEASE))
    commit(merged)

    assert tag(merged) == 1
    assert "wiki/v0.1.0" in capsys.readouterr().err
    assert "later/v0.1.0" not in git(merged, "tag")
