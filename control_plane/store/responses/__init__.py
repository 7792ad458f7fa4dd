"""Stored objects of the Responses API: their layout, their retention and their copies."""
