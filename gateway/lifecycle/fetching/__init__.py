"""How bundles reach a gateway that nobody can reach: it polls an address, or follows a topic."""
