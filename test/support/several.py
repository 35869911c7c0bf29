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
