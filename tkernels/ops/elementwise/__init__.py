"""Binary and comparison operators with torch's broadcasting and type promotion."""
