"""The four operator families. Each has the same parts: api, checks, plan, kernels, reference."""
