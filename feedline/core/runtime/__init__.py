"""The machine and the process: cores, memory, launchers, threads and locks."""
