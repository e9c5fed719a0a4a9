"""Plain text and JSON: parsing, shortening and quoting."""
