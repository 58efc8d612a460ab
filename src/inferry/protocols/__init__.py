"""Translation between clients and models, and nothing else."""
