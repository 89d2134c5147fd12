"""`specrouter bench`: workloads, arms, the run and its report."""
