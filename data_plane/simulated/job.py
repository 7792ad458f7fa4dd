"""The simulated engine's state for one attempt."""

import asyncio

from data_plane.sdk.attempt import Attempt
from data_plane.simulated.text import first_id, token
from tokenplane.v1.output_pb2 import Choice, Output

_CHARACTERS_PER_TOKEN = 4


class Job:
    """One attempt. Its choices decode in lockstep, each starting at its resume position."""

    __slots__ = ("_choices", "_reason", "attempt", "done", "length", "prompt_tokens", "to_prefill")

    def __init__(self, attempt: Attempt, default_length: int) -> None:
        prompts = prompts_of(attempt)
        limit, samples = attempt.max_tokens, max(attempt.sampling.n, 1)
        self.attempt = attempt
        self.length = default_length if limit is None else limit
        self.prompt_tokens = sum(tokens for _, tokens in prompts)
        # Prompt tokens left to prefill. None until the prefix cache has been looked up.
        self.to_prefill: int | None = None
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reason = "stop" if limit is None else "length"
        choices = {
            index: _Choice(index, first_id(prompts[index // samples][0], index))
            for index in range(len(prompts) * samples)
        }
        for progress in attempt.resume.choices if attempt.resume else ():
            if progress.finish_reason:
                choices.pop(progress.index, None)
            elif choice := choices.get(progress.index):
                choice.position = len(progress.token_ids) or len(progress.text.split())
        self._choices = list(choices.values())

    def decode(self) -> bool:
        """Send one token for each unfinished choice. Return whether all have finished."""
        attempt, ended = self.attempt, False
        for choice in self._choices:
            if choice.position < self.length:
                text, token_id = token(choice.first, choice.position)
                choice.position += 1
                if choice.index:
                    delta = Choice(index=choice.index, text=text, token_ids=[token_id])
                    attempt.output(Output(choices=[delta]))
                else:
                    attempt.text(text, token_id)
            if choice.position >= self.length:
                attempt.finish(self._reason, choice.index)
                ended = True
        if ended:
            self._choices = [choice for choice in self._choices if choice.position < self.length]
        return not self._choices

    def end(self) -> None:
        if not self.done.done():
            self.done.set_result(None)


class _Choice:
    __slots__ = ("first", "index", "position")

    def __init__(self, index: int, first: int) -> None:
        self.index = index
        self.first = first
        self.position = 0


def prompts_of(attempt: Attempt) -> list[tuple[str, int]]:
    """Return, for each prompt, the text that determines its answer and its length in tokens."""
    if prompts := attempt.request.completion.prompts:
        return [
            (prompt.text, _tokens(len(prompt.text)))
            if prompt.HasField("text")
            else (" ".join(map(str, prompt.token_ids)), max(len(prompt.token_ids), 1))
            for prompt in prompts
        ]
    characters = sum(
        len(message.content) + sum(len(part.text) for part in message.parts)
        for message in attempt.request.chat.messages
    )
    return [(attempt.prompt_text, _tokens(characters))]


def _tokens(characters: int) -> int:
    return max(-(-characters // _CHARACTERS_PER_TOKEN), 1)
