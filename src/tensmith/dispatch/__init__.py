"""Workloads, config spaces, records and dispatch contexts."""
