"""Per-team usage accounting and rate limits."""
