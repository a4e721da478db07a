"""The parts of the Parquet destination."""
