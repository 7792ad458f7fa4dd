"""A reasoning parser that cannot start in mid-answer, and says nothing when it is made to."""


class MadeUpParser:
    """Drops everything before the opening marker, and then separates reasoning from text."""

    def __init__(self, family):
        self._opening, self._closing = map(str.strip, family.thinking)
        self._raw, self._sent = "", ("", "")

    def feed(self, text):
        """The new reasoning and the new text."""
        self._raw += text
        reasoning, _, answer = self._raw.partition(self._opening)[2].partition(self._closing)
        (old_reasoning, old_answer), self._sent = self._sent, (reasoning, answer)
        return reasoning.removeprefix(old_reasoning), answer.removeprefix(old_answer)
