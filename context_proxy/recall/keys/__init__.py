"""Search keys that a model writes: index notes on folded messages, and query words for a question."""
