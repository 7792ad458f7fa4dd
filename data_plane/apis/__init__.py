"""One object for each HTTP API: it reads requests, and writes answers and errors."""
