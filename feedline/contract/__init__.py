"""Where the engine and its plugins meet: hooks, the registry, traits and their adapters."""
