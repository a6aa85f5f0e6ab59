"""Short convolutions and linear recurrences over packed documents that may share prefixes."""
