"""In the launcher: stores results, and shows the progress and the summary."""
