"""The real engines, each started as a process on this machine's CPU."""
