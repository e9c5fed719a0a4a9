"""One turn of a conversation, with no HTTP in it: resolve its history, prepare a prompt, commit the reply."""
