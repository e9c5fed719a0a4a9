"""The context-proxy command."""
