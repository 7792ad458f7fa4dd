"""Text that is safe to show in a terminal or a log."""


def printable(text: str) -> str:
    """One line, with control characters spelt out, so that no name can forge a line or a colour."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
