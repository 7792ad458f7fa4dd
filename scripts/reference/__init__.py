"""Generates the reference pages from the code. `make reference` runs it.

Each page begins with text that is written by hand, and the generated part follows its marker.
"""
