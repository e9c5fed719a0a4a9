"""Threads, background tasks, and the memory that requests share."""
