"""Stored conversations outside a turn: listed, exported, imported, edited and deleted."""
