"""Backing up a data folder, and putting one back."""
