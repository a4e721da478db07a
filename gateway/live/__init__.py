"""Live state: subscriptions to rows, and tables mirrored to MQTT."""
