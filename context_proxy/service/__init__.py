"""The path of a request: resolve history, plan, summarise, recall, forward, record."""
