"""How the network is executed on each device."""
