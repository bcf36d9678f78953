"""The plugins that the operator has installed."""
