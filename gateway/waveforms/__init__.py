"""Waveforms: blocks of samples in one column, and the SQL functions that measure them."""
