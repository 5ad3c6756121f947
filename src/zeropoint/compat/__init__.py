"""Other runtimes' Python interfaces, as thin layers over `Model`."""
