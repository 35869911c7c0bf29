"""Some servers cannot run under a uid that has no passwd entry. The image has one for each slot."""

import pwd
import re
from collections.abc import Iterable

from stdiobox.processes.root.uids import END_UID, FIRST_UID, SLOT_USER_PREFIX

# As Node, Python, Go and OpenSSH put it.
_COMPLAINT = re.compile(
    r"uv_os_get_passwd|getpwuid|unknown userid|No user exists for uid|No username set in the environment"
)


def has_entry(uid: int) -> bool:
    try:
        pwd.getpwuid(uid)
    except KeyError:
        return False
    return True


def cure(uid: int) -> str:
    if not FIRST_UID <= uid < END_UID:
        return f"add a passwd entry for uid {uid}, or run the box as a user who has one"
    command = f"useradd --no-create-home --uid {uid} {SLOT_USER_PREFIX}{uid - FIRST_UID}"
    return f"run `{command}` as root, and the same for the following uids, one for each slot in use"


def diagnosis(uid: int, words: Iterable[str]) -> str | None:
    """The cause and the cure, if that is what a child of this uid complains of."""
    if any(map(_COMPLAINT.search, words)) and not has_entry(uid):
        return f"needs a passwd entry, which its uid lacks: {cure(uid)}"
    return None
