"""Continuing an answer that another engine began."""
