"""What the conformance suite's `input_required` scenarios ask for, from a server of the stateless era."""

import json
import sys

PREFIX = "test_input_required_result_"
# The keys of each tool's questions, one a round.
ROUNDS = {
    "elicitation": ["user_name"],
    "request_state": ["confirm"],
    "multi_round": ["step1", "step2"],
    "tampered_state": ["confirm"],
    "prompt": ["user_context"],
}
FORM = {
    "message": "Your name?",
    "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}
DONE = {"type": "text", "text": "state-ok"}
RESULTS = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}, "prompts": {}}},
    "tools/list": {"tools": [{"name": PREFIX + name, "inputSchema": {"type": "object"}} for name in ROUNDS]},
    "prompts/list": {"prompts": [{"name": f"{PREFIX}prompt"}]},
    "tools/call": {"content": [DONE]},
    "prompts/get": {"messages": [{"role": "user", "content": DONE}]},
}


def result_of(method, params):
    keys = ROUNDS.get(params.get("name", "").removeprefix(PREFIX), [])
    step = int(params.get("requestState", 0))
    step += bool(keys) and keys[step] in params.get("inputResponses", {})
    if step == len(keys):
        return {"resultType": "complete", **RESULTS[method]}
    requests = {keys[step]: {"method": "elicitation/create", "params": FORM}}
    return {"resultType": "input_required", "inputRequests": requests, "requestState": str(step)}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        known = request["method"] in RESULTS
        error = {"error": {"code": -32601, "message": "Method not found"}}
        reply = {"result": result_of(request["method"], request["params"])} if known else error
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
