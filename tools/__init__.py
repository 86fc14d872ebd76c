"""Programs for working on tkernels. They run from a checkout, and are not installed."""
