"""Shows people a model's Plans: as tables, data, code, a page or a picture. It reads nothing else."""
