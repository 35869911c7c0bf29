"""A protected MCP server on the official Python SDK: protected_server.py PORT ISSUER."""

import sys

import jwt
import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer

PORT, ISSUER = sys.argv[1:]
URL = f"http://127.0.0.1:{PORT}/mcp"
KEYS = jwt.PyJWKClient(f"{ISSUER}/jwks")


class Verifier:
    async def verify_token(self, token):
        try:
            key = KEYS.get_signing_key_from_jwt(token)
            claims = jwt.decode(token, key, ["RS256"], audience=URL, issuer=ISSUER)
        except jwt.PyJWTError:
            return None
        return AccessToken(token=token, client_id=claims["client_id"], scopes=claims["scope"].split())


auth = AuthSettings(
    issuer_url=ISSUER, resource_server_url=URL, required_scopes=["mcp"], validate_token_resource=False
)
server = MCPServer("vendor", token_verifier=Verifier(), auth=auth)


@server.tool()
def whoami() -> str:
    token = get_access_token().token
    return f"{jwt.decode(token, options={'verify_signature': False})['sub']} {token}"


uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(PORT), log_level="warning")
