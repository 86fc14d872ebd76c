"""What users run today, written as well as we can. Optional libraries are imported when called."""
