"""The simulated engine's output: a pure function of prompt, choice and position.

Each token is a word such as " sim4821". No id repeats within VOCABULARY positions, so a test that
compares its output with `answer` detects any lost or duplicated token.
"""

import xxhash

VOCABULARY = 50_021  # A prime, so that the stride visits every id.
_STRIDE = 7919


def first_id(prompt: str, choice: int) -> int:
    return xxhash.xxh3_64_intdigest(prompt.encode(), choice) % VOCABULARY


def token(first: int, position: int) -> tuple[str, int]:
    """The text and the id at `position` of the answer that begins with the id `first`."""
    token_id = (first + position * _STRIDE) % VOCABULARY
    return f" sim{token_id}", token_id


def answer(prompt: str, count: int, choice: int = 0) -> list[tuple[str, int]]:
    """Return the first `count` tokens of a choice, as (text, id) pairs.

    `prompt` is the last chat message's text, or the choice's completion prompt. For a prompt of
    token ids, it is the ids joined by spaces.
    """
    first = first_id(prompt, choice)
    return [token(first, position) for position in range(count)]


def answer_text(prompt: str, count: int, choice: int = 0) -> str:
    return "".join(text for text, _ in answer(prompt, count, choice))
