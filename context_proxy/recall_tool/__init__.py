"""The tool with which a model fetches folded text. The proxy answers its calls, and the client never sees them."""
