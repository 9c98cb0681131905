"""Real evaluations: building, scoring and timing the plans of one workload."""
