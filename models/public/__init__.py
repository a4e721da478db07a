"""Recipes for public data sets. Each has a site, and a module that takes it through the gateway's commands."""
