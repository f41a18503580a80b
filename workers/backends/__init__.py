"""What runs a kernel on one device."""
