"""What to forward, shorten and fold so that a prompt fits. These are pure functions, with no I/O or clock."""
