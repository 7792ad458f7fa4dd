"""The web page at /dashboard. It is a client of /api/v1 and contains no secrets itself."""
