"""One `Api` object per HTTP API, which parses requests and serializes answers and errors."""
