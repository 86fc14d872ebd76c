"""Tables, curves and pages, made from result files and budgets."""
