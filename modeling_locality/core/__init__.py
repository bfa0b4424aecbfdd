"""Errors, stored records and their file names, devices, progress bars and shipped resources."""
