"""Train an unchanged LightningModule that does not fit in memory."""
