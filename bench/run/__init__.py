"""From a command line to results on disk."""
