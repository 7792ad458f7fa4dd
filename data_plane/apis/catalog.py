"""The table of HTTP APIs that engines serve, keyed by path."""

from collections.abc import Mapping
from types import MappingProxyType

from data_plane.apis.api import Api, Errors
from data_plane.apis.audio import Recording, Speech
from data_plane.apis.chat import Chat
from data_plane.apis.completions import Completions
from data_plane.apis.embeddings import Embeddings
from data_plane.apis.messages.api import Messages, MessageTokens
from data_plane.apis.relay import Relay
from data_plane.apis.responses.api import Compaction, InputTokens, Responses

# Token counting routes have no prompt keys: they do no prefill, and must work on a prompt that
# exceeds every context.
_RELAYED = (
    Responses(
        "/v1/responses",
        "OpenAI's Responses API",
        ("tools", "instructions", "input"),
        lambda question: {"input": question},
    ),
    InputTokens(
        "/v1/responses/input_tokens",
        "Count the tokens of an input",
        (),
        lambda question: {"input": question},
    ),
    Compaction(
        "/v1/responses/compact",
        "Compact a conversation",
        ("tools", "instructions", "input"),
        lambda question: {"input": question},
    ),
    Messages(
        "/v1/messages",
        "Anthropic's Messages API",
        ("tools", "system", "messages"),
        lambda question: {"messages": [{"role": "user", "content": question}], "max_tokens": 32},
    ),
    MessageTokens(
        "/v1/messages/count_tokens",
        "Count the tokens of a message",
        (),
        lambda question: {"messages": [{"role": "user", "content": question}]},
    ),
    *(
        Relay(
            path,
            "Rank documents",
            ("query", "documents"),
            lambda question: {"query": question, "documents": ["Paris", "Rome"]},
        )
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    ),
    *(
        Relay(
            path,
            "Score pairs of texts",
            ("text_1", "text_2", "queries", "documents", "query", "items"),
            lambda question: {"text_1": question, "text_2": "Paris"},
        )
        for path in ("/v1/score", "/score")
    ),
    Relay("/tokenize", "Tokenize", (), lambda question: {"prompt": question}),
    Relay("/detokenize", "Turn token ids into text", (), lambda question: {"tokens": [1, 2, 3]}),
    Speech("/v1/audio/speech", "Speak", (), lambda question: {"input": question, "voice": "alloy"}),
    Recording("/v1/audio/transcriptions", "Transcribe a recording", (), lambda question: {}),
    Recording("/v1/audio/translations", "Translate a recording", (), lambda question: {}),
    Relay(
        "/generate",
        "SGLang's native API",
        ("text", "input_ids"),
        lambda question: {"text": question},
    ),
)
APIS: Mapping[str, Api] = MappingProxyType(
    {api.path: api for api in (Chat(), Completions(), Embeddings(), *_RELAYED)}
)
RELAY_PATHS = tuple(api.path for api in _RELAYED)


def errors_at(path: str) -> Errors:
    """Return the error format of the API with the longest matching path, or else OpenAI's."""
    matching = [known for known in APIS if path.startswith(known)]
    return APIS[max(matching, key=len)] if matching else Errors()
