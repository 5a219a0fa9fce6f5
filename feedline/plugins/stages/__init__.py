"""The built-in stages. Listing them must not load numba, so kernels are imported where used."""
