"""Attachments of Responses and Messages requests, replaced by their text before translation."""
