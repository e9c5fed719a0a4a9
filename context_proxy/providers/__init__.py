"""Model providers: what is known of them, and the transports that reach them."""
