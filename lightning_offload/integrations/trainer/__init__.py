"""The Lightning side: strategies, precision, callbacks and checkpoint I/O."""
