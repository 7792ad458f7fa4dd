"""The HTTP/1.1 client that talks to engines.

A general-purpose client wakes several coroutines for each chunk of a stream, which would be most of
the CPU cost of a token. This client can forward a chunk directly from the socket's callback.
httptools does the parsing. There is no support for proxies, redirects, cookies or compression,
which engines do not need.
"""
