"""API keys that are issued at run time, and the identities that the config file does not list."""
