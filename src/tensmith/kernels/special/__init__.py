"""Operators that no index expression describes, or that the generic schedule runs too slowly."""
