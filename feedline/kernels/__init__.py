"""What compiled code is built from. Importing any module here but ``ahead`` loads numba."""
