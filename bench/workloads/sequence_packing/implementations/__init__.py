"""Ways to take the step. Each is given a `Training`, and returns a `StepReport`."""
