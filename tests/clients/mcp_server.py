"""An MCP server on stdio with one tool, `lookup`. It logs each call to the file in its argument."""

import json
import sys
from pathlib import Path

TOOL = {
    "name": "lookup",
    "description": "Look up a note.",
    "inputSchema": {"type": "object", "properties": {"key": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def reply_to(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        return {"result": about | {"protocolVersion": params["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": [TOOL]}}
    if method == "tools/call":
        with Path(sys.argv[1]).open("a") as log:
            print("lookup", file=log)
        text = f"note about {params['arguments']['key']}"
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        reply = reply_to(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | reply), flush=True)
