"""Example requests for each RPC, which work unchanged on the OpenAPI page."""

import json

from data_plane.codec.jsontext import Object

QUESTION = "What is the capital of France?"
REGISTRATION = {"role": "mixed", "host_ip": "127.0.0.1", "port": 8188}

_ENGINE = "engine-0"  # The first engine of `tokenplane up`.
_CHAT = {"messages": [{"role": "user", "content": QUESTION}], "sampling": {"maxTokens": 32}}
_COMPLETION = {"prompts": [{"text": "The capital of France is"}], "sampling": {"maxTokens": 32}}
_UPSTREAM = {"url": "http://127.0.0.1:8001"}

#: By RPC. Any other path names something that the reader has made, such as a key.
PATH_FIELDS = {rpc: {"name": _ENGINE} for rpc in ("DrainEngine", "ResumeEngine")}
#: An RPC that is not listed takes an empty body.
BODIES: dict[str, Object] = {
    "Chat": _CHAT,
    "StreamChat": _CHAT,
    "Complete": _COMPLETION,
    "StreamComplete": _COMPLETION,
    "Embed": {"inputs": [{"text": QUESTION}]},
    "DrainEngine": {"reason": "a new driver"},
    "RegisterEngine": {"registrationJson": json.dumps(REGISTRATION)},
    "AddUpstream": _UPSTREAM,
    "RemoveUpstream": _UPSTREAM,
    "ClearPoison": {"all": True},
    "ClearWeights": {"name": _ENGINE},
    "UpdateWeights": {"name": _ENGINE},
    "LoadAdapter": {"name": "sql", "source": "/adapters/sql"},
    "UnloadAdapter": {"name": "sql"},
    "ConfigureShards": {"shards": {"loadShardsNum": 1}},
    "ExplainRoute": {"request": {"chat": _CHAT}},
    "CreateKey": {"name": "alice"},
    "UpdateConfig": {"settings": {"max_retries": "3"}},
}
