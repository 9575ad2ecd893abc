"""Each is `loss(batch, objective)`, or returns one. A module imports only its own library."""
