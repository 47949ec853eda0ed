"""The engine's ports, and the devices on which their frames come and go."""
