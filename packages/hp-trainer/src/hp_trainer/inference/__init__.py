"""Using what a run has left: chatting with its model, and exporting one of its checkpoints."""
