"""A conversion with everything settled, its record, and its description for people."""
