"""An MCP server on stdio with 140 tools, each of about the size that a real issue tracker's have."""

import json
import sys

NAMES = ["get_ticket", *(f"list_records_{number}" for number in range(139))]
ADVICE = (
    "Results come in pages, newest first, and hold only what the signed-in account may read. Pass the cursor of one "
    "page to get the next. Archived entries are omitted unless they are asked for, and times are given in UTC. "
)


def described(name):
    fields = ("key", "workspace", "cursor", "order")
    properties = {field: {"type": "string", "description": f"The {field}, as the site shows it."} for field in fields}
    return {
        "name": name,
        "description": f"{name.replace('_', ' ').capitalize()} from the tracker. {ADVICE * 3}",
        "inputSchema": {"type": "object", "properties": properties},
        "annotations": {"readOnlyHint": True},
    }


def result_of(method, given):
    if method == "initialize":
        about = {"name": "tracker", "version": "1"}
        return {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [described(name) for name in NAMES]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"Ticket {given['arguments']['key']} is open."}]}
    return None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = result_of(request["method"], request.get("params"))
            outcome = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
