"""Ways to search one task's space."""
