"""The commands' settings, and how they are read from flags, variables and the config file."""
