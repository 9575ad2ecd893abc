"""In the launcher: starts and watches workers, on this machine, as ranks or through Slurm."""
