"""A conversation's messages: what they say, how they form a tree, and how a request is matched against it."""
