"""The report as one web page, and its plots as files."""
