"""What replication costs, and how quickly it follows. It needs root, for network namespaces."""
