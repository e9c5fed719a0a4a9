"""`context-proxy evaluate`: a real model's answers through the proxy, beside its answers without it."""
