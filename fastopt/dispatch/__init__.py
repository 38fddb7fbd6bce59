"""Takes one call to a backend: validate, plan, run, verify, report."""
