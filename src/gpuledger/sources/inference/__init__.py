"""Reads the token counters of inference servers, routers and gateways."""
