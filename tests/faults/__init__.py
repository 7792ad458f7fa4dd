"""A seeded fault simulation of the real control plane under the virtual clock."""
