"""Runs each point as a Slurm job. It needs submitit, which is an extra."""
