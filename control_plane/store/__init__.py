"""What a replica keeps beyond the life of a request."""
