"""From a conversation to a prompt and a grammar, and from the text that follows to events."""
