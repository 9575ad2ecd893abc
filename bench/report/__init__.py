"""From results on disk to rows and tables."""
