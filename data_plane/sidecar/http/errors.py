"""The errors of the HTTP client."""


class HttpError(Exception):
    pass


class ConnectFailed(HttpError):
    """The name is unknown, the connection was refused, or TLS failed."""


class ConnectTimeout(HttpError):
    pass


class ConnectionBroke(HttpError):
    """The connection ended before the response did."""


class NotHttp(HttpError):
    """The server's reply is not valid HTTP, or its headers are too large."""
