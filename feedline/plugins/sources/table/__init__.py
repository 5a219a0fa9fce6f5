"""Tables as sources. Only ``source`` and ``options`` may be imported without pyarrow."""
