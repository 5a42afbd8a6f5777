"""The built-in providers, one module an objective."""
