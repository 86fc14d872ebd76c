"""Device code of the losses."""
