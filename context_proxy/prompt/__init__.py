"""The draft of a prompt, the steps that work on it, and rendering it for the provider."""
