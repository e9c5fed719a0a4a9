"""The three client protocols, as adapters."""
