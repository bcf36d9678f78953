"""The built-in adapters, one module for each agent client."""
