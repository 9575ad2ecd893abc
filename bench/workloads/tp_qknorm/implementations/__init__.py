"""Each is set up from the process group and the sizes, and then maps shards to shards."""
