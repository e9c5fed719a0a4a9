"""What the proxy costs in time and memory. Everything runs on loopback, and is measured through Linux's /proc."""
