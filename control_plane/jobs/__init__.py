"""The top floor: each request, from its admission to its end."""
