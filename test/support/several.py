"""A box that serves several fake providers."""

from support import providers
from support.box import Box, tool_request


class SeveralBox(Box):
    """`more` are further entries of BOX_PROVIDERS. `descriptors` has changes to each provider, by name."""

    def __init__(self, home, names=("alpha", "beta"), *, more=(), env=None, descriptors=None, **how):
        self.directories = [
            providers.write_provider(home, name=name, title=name.title(), **(descriptors or {}).get(name, {}))
            for name in names
        ]
        listed = dict.fromkeys(("BOX_PROVIDER", "BOX_PROVIDER_DIR", "BOX_COMMAND", "BOX_IDENTITY_AUDIENCE"))
        listed["BOX_PROVIDERS"] = ",".join(map(str, [*self.directories, *more]))
        super().__init__(home, env=listed | (env or {}), **how)

    def call_at(self, name, tool, arguments=None, **claims):
        """The result of a call at that provider's path, signed for it unless `aud` says otherwise."""
        reply = self.request(*tool_request(tool, arguments, **{"aud": name, **claims}), path=f"/mcp/{name}")
        assert reply.status == 200, reply
        return reply.json()["result"]


class CompanyBox(SeveralBox):
    """With callers from an identity provider, and no door."""

    def __init__(self, home, issuer_url, policy, *names, env=None, **how):
        self.policy_file = home / "policy.yaml"
        settings = {"BOX_AUTH": "oidc", "BOX_OIDC_ISSUER": issuer_url, "BOX_POLICY_FILE": self.policy_file}
        settings |= {"BOX_BEARER_TOKEN": None, "BOX_IDENTITY_SECRET": None}
        super().__init__(home, *names, env=settings | (env or {}), **how)
        self.write_policy(policy)

    def write_policy(self, policy):
        (draft := self.policy_file.with_suffix(".new")).write_text(policy)
        draft.rename(self.policy_file)

    def ask(self, token, method, params=None, path="/mcp"):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
        return self.request(message, {"Authorization": token and f"Bearer {token}"}, path=path)

    def call_as(self, token, tool, arguments=None, path="/mcp"):
        reply = self.ask(token, "tools/call", {"name": tool, "arguments": arguments or {}}, path)
        assert reply.status == 200, reply
        return reply.json()["result"]
