"""Device code. The reductions themselves are the scatter family's."""
