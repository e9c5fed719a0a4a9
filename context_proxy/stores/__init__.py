"""SQLite and PostgreSQL, over one set of queries."""
