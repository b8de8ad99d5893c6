"""The public functions: checks, plan, autograd and registration with torch."""
