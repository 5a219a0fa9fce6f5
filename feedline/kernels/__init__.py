"""What compiled code is built from. Importing any module here loads numba."""
