"""In the launcher: turns a command line into points, and works out what is left to do."""

from bench.run.plan.points import Planned, label_points, plan_points

__all__ = ["Planned", "label_points", "plan_points"]
