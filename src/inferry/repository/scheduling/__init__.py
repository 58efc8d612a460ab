"""Getting a request to an instance of its model: alone, in a batch, in a sequence, or by steps."""
