"""Other libraries' interfaces, as thin adapters, so that programs move by changing an import."""
