"""The real control plane under a virtual clock."""
