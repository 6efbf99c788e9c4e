"""Sources of rows: DataFrames, files, datasets of several files, the outcomes join, and Spark."""
