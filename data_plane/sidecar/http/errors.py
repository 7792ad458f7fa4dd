"""What can go wrong between the client and a server."""


class HttpError(Exception):
    pass


class ConnectFailed(HttpError):
    """The name is unknown, the connection was refused, or TLS failed."""


class ConnectTimeout(HttpError):
    pass


class ConnectionBroke(HttpError):
    """The connection ended before the response did."""


class NotHttp(HttpError):
    """The server's bytes are no HTTP response, or its head is too large."""
