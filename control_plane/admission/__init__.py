"""Admission: validates a request, and derives the facts that the rest of the control plane reads.

This is the only package that distinguishes the forms of a request (chat, completion, embedding and
relay), or knows an HTTP path.
"""
