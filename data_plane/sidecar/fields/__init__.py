"""What each field of a request means for an answer that another engine is to continue."""
