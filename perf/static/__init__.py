"""What a call would do on an H100, counted from its plans and machine code. Nothing is timed."""
