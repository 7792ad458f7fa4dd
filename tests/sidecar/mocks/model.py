"""A toy model whose tokens are bytes. Any slip in a rebuilt prompt changes what it writes."""

import codecs
import zlib

OPEN_TURN = "<assistant>"
STORY = " café 😀 one, two, three, four. The end"


def encode(text):
    return list(text.encode())


def decode(ids):
    return bytes(ids).decode(errors="replace")


def render(messages, leave_open):
    turns = []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "[image]") for part in content)
        turns.append(f"<{message['role']}>{content}</>")
    text = "".join(turns)
    return text.removesuffix("</>") if leave_open else text + OPEN_TURN


def answer_to(prompt, seed=None):
    return f"{zlib.crc32(f'{prompt}{seed}'.encode()):08x}{STORY}"


def continuation(ids, seed):
    """The tokens that follow `ids`. A prompt ends with an open turn or a question mark."""
    context = bytes(ids)
    mark = OPEN_TURN.encode() if OPEN_TURN.encode() in context else b"?"
    before, found, written = context.rpartition(mark)
    if not found:
        before, written = context, b""
    answer = answer_to(decode(before + found), seed).encode()
    return list(answer[len(written) :] if answer.startswith(written) else b"derailed")


def deltas(tokens, limit, stops, holds_back):
    """Yield (text, token, finish reason), as an engine that looks only at its own output does."""
    characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
    held = max(map(len, stops), default=1) - 1 if holds_back else 0
    text, sent = "", 0
    for count, token in enumerate(tokens, 1):
        text += characters.decode(bytes([token]))
        ends = [text.find(stop) for stop in stops if stop in text]
        finish = "stop" if ends or count == len(tokens) else "length" if count == limit else None
        ready = max(min(ends) if ends else len(text) - (0 if finish else held), sent)
        yield text[sent:ready], token, finish
        sent = ready
        if finish:
            return
