"""From a command line and a sweep file to the settings of each point."""
