"""Workers that are several ranks, started by torchrun on one node or several."""
