"""Files for an agent to read."""

from matplotlib.figure import Figure


def draw(path, text):
    """Write a PNG or a PDF with this text, depending on the path's suffix."""
    figure = Figure(figsize=(3, 1))
    figure.text(0.1, 0.5, text)
    figure.savefig(path)
    return path
