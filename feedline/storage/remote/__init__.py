"""Object stores and web servers, as folders."""
