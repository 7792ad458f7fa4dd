"""Stands in for a model's weights: the next tokens are a function of the prompt and the seed.

A chat's question names a script, as in `Q=calls/3/x7`: the case, the tokens in a step and any word.
With `3a` in place of `3`, a marker never shares its step with another token.
The first prompt with that question is taken as the model's own. A later prompt must be that one
followed by a beginning of the script, whitespace aside, or the model writes DERAILED.
"""

import random
import re

from tests.engines.families.catalog import COLOURS

_QUESTION = re.compile(r"Q=(\w+)/(\d)(a?)/\w+")


class TokenSource:
    def __init__(self, family, tokenizer):
        self._family, self._tokenizer, self._prompts = family, tokenizer, {}
        self._marker_ids = set(tokenizer.get_added_vocab().values())
        self._end_ids = {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|call|>")}

    def steps(self, prompt_ids, temperature, seed, stop_ids, limit):
        """Yield the ids of each step, with "stop" or "length" beside the last."""
        prompt = self._decode(prompt_ids)
        question = _QUESTION.search(prompt)
        ids = self._answer(prompt, question, temperature, seed) if question else self._encode("ok")
        ids = [*ids, self._tokenizer.eos_token_id]
        length = 1 + next(n for n, id in enumerate(ids) if id in self._end_ids or id in stop_ids)
        finish, ids = "stop" if length <= limit else "length", ids[: min(length, limit)]
        size = int(question[2]) if question else 1
        markers = self._marker_ids if question and question[3] else ()
        steps = [[]]
        for id in ids:
            last = steps[-1]
            if last and (len(last) == size or id in markers or last[-1] in markers):
                steps.append([])
            steps[-1].append(id)
        for step in steps:
            yield step, finish if step is steps[-1] else None

    def _answer(self, prompt, question, temperature, seed):
        first_prompt = self._prompts.setdefault(question[0], prompt)
        written, colours = prompt[len(first_prompt) :], list(COLOURS)
        if temperature:
            random.Random(seed).shuffle(colours)
        for colour in colours if prompt.startswith(first_prompt) else ():
            for script in self._family.scripts(question[1], colour):
                if (rest := self._rest(script, written)) is not None:
                    return rest
        print(f"DERAILED after {prompt[-200:]!r}", flush=True)
        return self._encode("DERAILED")

    def _rest(self, script, written):
        ids = self._encode(script)
        for count in range(len(ids) + 1):
            if self._decode(ids[:count]) == written:
                return ids[count:]
        if script.startswith(written):
            return self._encode(script[len(written) :])
        found = re.match(r"\s*".join(["", *map(re.escape, "".join(written.split()))]), script)
        if not found:
            return None
        rest = script[found.end() :]
        return self._encode(rest.lstrip() if written[-1].isspace() else rest)

    def _decode(self, ids):
        return self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)
