# `context-proxy check` validates this file. docs/settings.md lists every setting.
server: {host: 127.0.0.1, port: 8000}
store: sqlite:///context-proxy.db

routes:
  # Clients put a route's name in "model". The key is read from OPENAI_API_KEY, and the window from LiteLLM's table.
  - name: chat
    model: openai/gpt-4o-mini
    compression:
      max_tokens: auto # fold when that lowers the bill, long before the window is full
    recall:
      # The model writes search notes on what is folded, so that recall finds more. The folded text is read once more,
      # and about a fifth as much is written. Remove this to spend nothing on it.
      notes_route: chat

  # Past 50 messages, the oldest turn is condensed into one sentence, one turn at a time.
  - name: rolling
    model: openai/gpt-4o-mini
    compression: {max_messages: 50, compress_to: 1.0}

  # A local llama-server, with no key. Its window is read from its /v1/models.
  - name: local
    api_base: http://127.0.0.1:8080/v1

  # Any other LiteLLM model name, such as anthropic/claude-sonnet-4-5, with its provider's usual key variable.
  - name: "*"
