"""Other runtimes, a file each, behind one interface."""
