"""One exchange between a client and a provider: retries, fallbacks and the relay of the reply."""
