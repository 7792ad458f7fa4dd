"""One engine as an HTTP server: its address, the requests to it, and its replies and errors."""
