"""Who is picked. A new policy is a file here, a line in catalog.py and a name in settings.py."""
