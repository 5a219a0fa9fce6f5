"""The ``feedline`` command."""
