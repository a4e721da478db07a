"""Three gateways with everything on, for a long time: `python -m hil.soak`."""
