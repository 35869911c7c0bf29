"""What a stand-in answers to the real servers of the shipped providers."""

WORDS = "from the vendor"


def answer(exchange):
    """One reply that each server can parse. It echoes the credential, as a careless vendor would."""
    said = f"{WORDS}: {exchange.headers['Authorization']}"
    if "/issue/OLD-1" in exchange.path:
        exchange.reply(status=302, headers={"Location": exchange.path.replace("OLD-1", "AB-1")})
    elif exchange.path == "/api/graphql":
        exchange.reply({"data": {"ciCatalogResources": {"nodes": [{"name": said}]}}})
    elif "/rest/api/2/field" in exchange.path:
        exchange.reply([])
    else:
        about = {"id": 1, "key": "AB-1", "name": said, "title": said, "username": "ann", "state": "active"}
        found = [{"id": "1", "name": said, "title": said, "url": "https://a.test", "content": said}]
        exchange.reply(about | {"fields": {"summary": said}, "results": found})
