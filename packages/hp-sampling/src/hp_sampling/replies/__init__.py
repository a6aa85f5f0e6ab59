"""Reading what a model wrote into reasoning, answer and tool calls, in its chat template's own markup."""
