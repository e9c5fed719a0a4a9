"""Durable state on SQLite or PostgreSQL, and the copies of it that a process keeps in memory."""
