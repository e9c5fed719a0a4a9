"""What the inspector shows: a conversation's requests, the prompt of each, and what became of each message."""
