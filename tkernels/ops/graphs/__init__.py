"""Message passing: a scatter whose rows are gathered, and never stored."""
