"""Runs a sweep. Start with launch.py, which shows the whole way of a point."""
