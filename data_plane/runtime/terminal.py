"""Text that is safe to show in a terminal or a log."""


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot forge a log line or a color."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
