"""Graph rewrites, one per module. None of them changes a byte of any result."""
