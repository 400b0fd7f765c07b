"""What Slurm and job tables say of runs, and the usage that follows from those records."""
