"""The rigs `drains` and `budget`: what goes upstream, held against the load's own record."""
