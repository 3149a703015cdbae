"""The study file, variants, tuning, and local and SLURM jobs."""
