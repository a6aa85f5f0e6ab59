"""A transformer's layers on a CPU, in fewer passes over memory and with less saved for backward."""
