"""Search engines over a conversation's passages."""
