"""Adapters for agent clients: the interface that they implement, the events that they yield, and the built-in ones."""
