"""Completion lengths for any workload, drawn from a distribution or read from a file."""
