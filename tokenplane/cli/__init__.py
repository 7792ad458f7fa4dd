"""The `tokenplane` command line: the entry point, the help, and the operator's commands."""
