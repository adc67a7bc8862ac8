"""`audit`: reads a compiled program's collectives, and flags the costly ones."""
