"""Routing policies: each picks one of the targets that are free to take a request.

A new policy needs a file here, a line in `catalog.py` and a name in `routing/settings.py`.
"""
