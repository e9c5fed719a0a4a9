"""Threads, background tasks and pauses after a failure."""
