"""The HTTP/1.1 client that talks to engines.

A general client wakes several coroutines for each piece of a stream, which was most of what a token
cost. This one can hand a piece on from the socket's callback. httptools does the parsing. It has
only what engines need: no proxies, redirects, cookies or compression.
"""
