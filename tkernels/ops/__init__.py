"""The four operator families. docs/architecture.md lists the files that each has."""
