"""The cases that `tkernels check` runs, and how their results are judged."""
