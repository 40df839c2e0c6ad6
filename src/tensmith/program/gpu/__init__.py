"""A Program as a GPU runs it: a list of launches in place of entry points."""
