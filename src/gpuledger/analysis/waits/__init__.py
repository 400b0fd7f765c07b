"""Works out how long jobs waited for GPUs."""
