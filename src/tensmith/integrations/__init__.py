"""Tensmith behind the interfaces of other libraries."""
