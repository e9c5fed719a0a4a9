"""The settings: their schema, and how they are read from a file or a mapping."""
