"""The sharding plan: what it says, how it is derived and how it is checked. It needs no process group."""
