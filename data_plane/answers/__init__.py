"""Sinks that merge several attempts into one streamed answer, and that assemble unary answers."""
