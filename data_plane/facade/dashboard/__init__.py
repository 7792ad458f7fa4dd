"""The page at /dashboard. It is a client of /api/v1, and holds no secret itself."""
