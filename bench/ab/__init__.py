"""Measures two versions of the code in turns, until it can say what got faster or slower."""

from bench.ab.command import main

__all__ = ["main"]
