"""Conversations that people have saved in files, for `replay` and `conversations import`."""
