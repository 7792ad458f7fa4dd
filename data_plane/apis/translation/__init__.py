"""What the APIs share that the facade translates into chat: Responses and Messages."""
