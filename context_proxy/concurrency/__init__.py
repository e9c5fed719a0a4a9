"""Threads, background tasks, the use of memory and pauses after a failure."""
