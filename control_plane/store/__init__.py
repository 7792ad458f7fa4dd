"""State that outlasts a process: ordered tables in SQLite, Valkey or memory."""
