"""Adapters for other libraries. Each is imported by name, so that none of them is a dependency."""
