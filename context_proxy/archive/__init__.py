"""Stored conversations, for people: listed, explained, exported, imported and deleted."""
