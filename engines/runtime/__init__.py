"""Processes, devices, disks and the console."""
