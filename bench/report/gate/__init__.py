"""Whether anything got slower between two sets of results."""
