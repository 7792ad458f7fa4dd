"""The attached engines: their links, what they report, and which models they serve."""
