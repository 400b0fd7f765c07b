"""The pages about running the fleet: its hardware, its served models, and what its policies do."""
