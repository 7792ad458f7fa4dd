"""Code shared by the two APIs that are translated into chat completions: Responses and Messages."""
