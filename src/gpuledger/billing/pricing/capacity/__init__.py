"""Works out the capacity that has a cost beside its usage: declared nodes, cloud nodes and reserved GPUs."""
