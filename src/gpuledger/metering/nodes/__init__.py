"""Which cards and nodes are in the fleet, and each node's state."""
