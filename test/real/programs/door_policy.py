"""What the door's own policy code allows. Reads cases on stdin, and prints each caller's names."""

import json
import sys
from types import SimpleNamespace

from keystone_mcp.rbac.human_identity import has_interactive_human_identity, requires_human_identity
from keystone_mcp.rbac.policy import PolicyContractError, load_policy_file


def allowed(path, callers, names):
    """None for a policy that the door does not take."""
    try:
        policy = load_policy_file(path)
    except PolicyContractError:
        return None

    def may(roles, is_person, name):
        who = SimpleNamespace(subject_type="human" if is_person else "service", claims={"interactive": True})
        is_barred = requires_human_identity(name, policy) and not has_interactive_human_identity(who)
        return policy.allows(frozenset(roles), name) and not is_barred

    return [[name for name in names if may(*caller, name)] for caller in callers]


print(json.dumps([allowed(*case) for case in json.load(sys.stdin)]))
