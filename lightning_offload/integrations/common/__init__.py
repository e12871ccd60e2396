"""What the integrations with the Trainer and with Fabric share."""
