"""Statistics, tables, plots and films of experiments."""
