"""How processes share a queue: its directory, cursors, membership and failure notes."""
