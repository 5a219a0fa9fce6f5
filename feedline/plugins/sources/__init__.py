"""The built-in sources. Each imports its heavy dependencies only when it is used."""
