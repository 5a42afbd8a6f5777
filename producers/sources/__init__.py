"""From users' files to a memory-mapped cache of tokens, divided into splits."""
