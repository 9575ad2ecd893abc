"""In a worker process: checks implementations, times them, and checks them again."""
