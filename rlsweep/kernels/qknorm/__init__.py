"""RMSNorm of queries and keys whose width is split across ranks."""
