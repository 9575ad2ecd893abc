"""Turns the functions given to `rlsweep.measure` into an ordinary workload, and launches it."""
