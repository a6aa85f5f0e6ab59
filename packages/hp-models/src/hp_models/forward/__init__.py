"""One micro-batch's way through the model: its inputs, attention, the output head and the losses."""
