"""How a whole trace used a device's lanes."""
